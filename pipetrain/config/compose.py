"""Laying a config file, flags and key=value over the schema. Later wins."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipetrain.config.files import (
    PACKAGED,
    architectures,
    compose_defaults,
    escape,
    find_config,
    read_config,
)
from pipetrain.config.values import parse, unquote
from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema import KEYS, SECTIONS, Config, complete, find_key, from_dict, nest

Layer = dict[str, Any]  # Dotted keys to values, in which `${` starts an interpolation.


def compose(
    file: str | None = None, flags: Mapping[str, Any] | None = None, overrides: Sequence[str] = ()
) -> tuple[Config, set[str]]:
    """The checked config, and the keys that the arguments set.

    `flags` maps dotted keys to parsed values. `overrides` are `key=value` or `group=name` as typed.
    """
    path = find_config(file) if file is not None else None
    layers = [
        *(read_config(path) if path else ()),
        {name: escape(value) for name, value in (flags or {}).items()},
        *_override_layers(overrides, path.parent if path else Path()),
    ]
    given = {name for layer in layers for name in layer}

    # The architecture named last goes just beneath the layer that names it.
    named = [index for index, layer in enumerate(layers) if "model.arch" in layer]
    if named:
        layers.insert(named[-1], _architecture(layers[named[-1]]["model.arch"]))
    else:
        layers.insert(0, _architecture(KEYS["model.arch"].default))

    merged: Layer = {}
    for layer in layers:
        # DATA and a list of corpora take each other's place.
        if layer.get("data.corpora"):
            merged |= {"data.path": None, "data.corpus": None}
        if layer.get("data.path"):
            merged["data.corpora"] = None
        merged |= layer
    where = f" in {path}" if path else ""  # Whatever was typed has been parsed already.
    config = from_dict(nest(_values(merged, where)))
    complete(config)
    return config, given


def _override_layers(overrides: Sequence[str], folder: Path) -> list[Layer]:
    groups, values = [], {}
    for override in overrides:
        name, _, text = override.lstrip("+").partition("=")
        if name in SECTIONS:
            groups.append(compose_defaults([{name: escape(unquote(text))}], {}, folder))
        else:
            values[name] = escape(parse(find_key(name), None if text == "null" else unquote(text)))
    return [*groups, values]


def _architecture(name: Any) -> Layer:
    known = architectures()
    if name not in known:
        raise UserError(
            f"--arch {name} is not implemented.{did_you_mean(str(name), known)} "
            f"The architectures are {', '.join(known)}."
        )
    inherited, own = read_config(PACKAGED / "model" / f"{name}.yaml")
    return inherited | own


def _values(layer: Layer, where: str) -> dict[str, Any]:
    """Parsed values, with interpolations replaced by what they name, which may be any key."""
    pending = {name: value for name, value in layer.items() if "${" in str(value)}
    values = {name: key.default for name, key in KEYS.items()}
    for name, value in layer.items():
        if name not in pending:
            values[name] = parse(KEYS[name], value, name + where)
    if not pending:
        return values

    from omegaconf import OmegaConf  # Slow to import, and --help does without.
    from omegaconf.errors import OmegaConfBaseException

    tree = OmegaConf.create(nest({name: escape(value) for name, value in values.items()}))
    try:
        for name, value in pending.items():
            OmegaConf.update(tree, name, value, merge=False)
        for name in pending:
            found = OmegaConf.select(tree, name)
            if OmegaConf.is_config(found):
                found = OmegaConf.to_container(found, resolve=True)
            values[name] = parse(KEYS[name], found, name + where)
    except OmegaConfBaseException as error:
        raise UserError(
            f"{name}{where} is {pending[name]!r}, which cannot be resolved: "
            f"{str(error).splitlines()[0]}. ${{section.key}} stands for another key; "
            "write \\${ for the text."
        ) from None
    return values
