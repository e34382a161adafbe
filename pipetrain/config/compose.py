"""Laying a config file, flags and key=value over the schema. Later wins."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True)
class Request:
    """The settings that a command was given, before any default fills the rest."""

    from_file: list[Layer]
    typed: list[Layer]
    file: Path | None = None

    @staticmethod
    def read(
        file: str | None = None,
        flags: Mapping[str, Any] | None = None,
        overrides: Sequence[str] = (),
    ) -> "Request":
        """`flags` has dotted keys and parsed values; `overrides`, `key=value` or `group=name`."""
        path = find_config(file) if file is not None else None
        typed = [
            escape(dict(flags or {})),
            *_override_layers(overrides, path.parent if path else Path()),
        ]
        return Request(list(read_config(path)) if path else [], typed, path)

    @property
    def given(self) -> set[str]:
        """The keys that the file or the arguments set."""
        return {name for layer in [*self.from_file, *self.typed] for name in layer}

    @property
    def architecture_keys(self) -> set[str]:
        """The keys that an architecture sets, if one is named."""
        name = _merged([*self.from_file, *self.typed]).get("model.arch")
        return set(_architecture(name)) if name else set()

    def draft(self, beneath: Mapping[str, Any] | None = None) -> Config:
        """Return the config with each key checked by itself. `beneath` has further defaults."""
        defaults, layers = escape(dict(beneath or {})), [*self.from_file, *self.typed]
        # The architecture named last goes just beneath the layer that names it.
        if named := [index for index, layer in enumerate(layers) if "model.arch" in layer]:
            name = layers[named[-1]]["model.arch"]
            sizes = _architecture(name)
            if defaults.get("model.arch") == name:  # A run's own sizes outrank its architecture's.
                sizes = {key: defaults.get(key, value) for key, value in sizes.items()}
            layers.insert(named[-1], sizes)
        else:
            defaults = _architecture(KEYS["model.arch"].default) | defaults
        merged = _merged([defaults, *layers])
        if self._names_other_data(_merged([defaults, *self.from_file])):
            merged |= {"data.corpus": None, "data.archive": None}

        config = Config()
        where = f" in {self.file}" if self.file else ""  # What was typed has been parsed already.
        for name, value in _values(merged, where).items():
            setattr(getattr(config, KEYS[name].section), KEYS[name].field, value)
        return config

    def config(self, beneath: Mapping[str, Any] | None = None) -> Config:
        """Return the complete config, and refuse settings that contradict each other."""
        config = from_dict(asdict(self.draft(beneath)))
        complete(config)
        return config

    def _names_other_data(self, untyped: Layer) -> bool:
        """A config's known corpus belongs in the config's folder, and never in a typed DATA."""
        typed = _merged(self.typed)
        if not typed.get("data.path") or typed.get("data.corpus") or typed.get("data.archive"):
            return False
        return Path(typed["data.path"]) != Path(untyped.get("data.path") or "")


def compose(
    file: str | None = None, flags: Mapping[str, Any] | None = None, overrides: Sequence[str] = ()
) -> tuple[Config, set[str]]:
    """Return the checked config, and the keys that the arguments set."""
    request = Request.read(file, flags, overrides)
    return request.config(), request.given


def _merged(layers: Sequence[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        # DATA and a list of corpora take each other's place.
        if layer.get("data.corpora"):
            merged |= {"data.path": None, "data.corpus": None}
        if layer.get("data.path"):
            merged["data.corpora"] = None
        merged |= layer
    return merged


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
