"""Laying a config file, flags and key=value over the schema. A later layer wins."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipetrain.config.files import (
    PACKAGED_DIR,
    architectures,
    compose_defaults,
    escape,
    find_config,
    read_config,
)
from pipetrain.config.values import parse_value, unquote
from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema import (
    KEYS,
    SECTIONS,
    Config,
    Tag,
    complete_config,
    config_from_dict,
    find_key,
    keys_with,
    nest,
    with_settings,
)

Layer = dict[str, Any]  # Dotted keys to values, in which `${` starts an interpolation.


@dataclass(frozen=True)
class ConfigRequest:
    """The settings that a command was given, before any default fills the rest."""

    from_file: list[Layer]
    typed: list[Layer]
    file: Path | None = None

    @staticmethod
    def read(
        file: str | None = None,
        flags: Mapping[str, Any] | None = None,
        overrides: Sequence[str] = (),
    ) -> "ConfigRequest":
        """Read a command's config file, its flags (as parsed values by key) and its key=value."""
        path = find_config(file) if file is not None else None
        typed = [
            escape(dict(flags or {})),
            *_override_layers(overrides, path.parent if path else Path()),
        ]
        return ConfigRequest(list(read_config(path)) if path else [], typed, path)

    @property
    def given(self) -> set[str]:
        """Return the keys that the file or the arguments set."""
        return {name for layer in [*self.from_file, *self.typed] for name in layer}

    @property
    def architecture_keys(self) -> set[str]:
        """Return the keys that the named architecture sets, if one is named."""
        name = _merge([*self.from_file, *self.typed]).get("model.arch")
        return set(_architecture_settings(name)) if name else set()

    def draft(self, beneath: Mapping[str, Any] | None = None) -> Config:
        """Return the config with each key checked by itself. `beneath` has further defaults."""
        defaults, layers = escape(dict(beneath or {})), [*self.from_file, *self.typed]
        # The architecture named last goes just beneath the layer that names it.
        if named := [index for index, layer in enumerate(layers) if "model.arch" in layer]:
            name = layers[named[-1]]["model.arch"]
            sizes = _architecture_settings(name)
            if defaults.get("model.arch") == name:  # A run's own sizes outrank its architecture's.
                sizes = {key: defaults.get(key, value) for key, value in sizes.items()}
            layers.insert(named[-1], sizes)
        else:
            defaults = _architecture_settings(KEYS["model.arch"].default) | defaults
        merged = _merge([defaults, *layers])
        if parse_value(
            KEYS["data.preference"], merged.get("data.preference")
        ):  # Dropout blurs the margins.
            merged |= dict.fromkeys(keys_with(Tag.DROPOUT) - self.given - set(beneath or ()), 0.0)
        if self._names_other_data(_merge([defaults, *self.from_file])):
            merged |= {"data.corpus": None, "data.archive": None}

        where = f" in {self.file}" if self.file else ""  # What was typed has been parsed already.
        return with_settings(Config(), _resolve_values(merged, where))

    def config(self, beneath: Mapping[str, Any] | None = None) -> Config:
        """Return the complete config, and refuse settings that contradict each other."""
        config = config_from_dict(asdict(self.draft(beneath)))
        complete_config(config)
        return config

    def _names_other_data(self, untyped: Layer) -> bool:
        """Return whether DATA is another folder than the one that the config's corpus goes in."""
        typed = _merge(self.typed)
        if not typed.get("data.path") or typed.get("data.corpus") or typed.get("data.archive"):
            return False
        return Path(typed["data.path"]) != Path(untyped.get("data.path") or "")


def _merge(layers: Sequence[Layer]) -> Layer:
    """Merge the layers into one, in which the last value of each key wins."""
    merged: Layer = {}
    for layer in layers:
        # DATA and a list of corpora take each other's place.
        if layer.get("data.corpora"):
            merged |= {"data.path": None, "data.corpus": None}
        if layer.get("data.path"):
            merged["data.corpora"] = None
        # A number of epochs switches both directions on, and switching them off drops it.
        if layer.get("data.both_directions_epochs"):
            merged["data.both_directions"] = True
        if layer.get("data.both_directions") is False:
            merged["data.both_directions_epochs"] = None
        merged |= layer
    return merged


def _override_layers(overrides: Sequence[str], folder: Path) -> list[Layer]:
    """Return a layer for each `group=name`, and then one for every `key=value`."""
    groups, values = [], {}
    for override in overrides:
        name, _, text = override.lstrip("+").partition("=")
        if name in SECTIONS:
            groups.append(compose_defaults([{name: escape(unquote(text))}], {}, folder))
        else:
            values[name] = escape(
                parse_value(find_key(name), None if text == "null" else unquote(text))
            )
    return [*groups, values]


def _architecture_settings(name: Any) -> Layer:
    """Return the keys that `--arch NAME` sets."""
    known = architectures()
    if name not in known:
        raise UserError(
            f"--arch {name} is not implemented.{did_you_mean(str(name), known)} "
            f"The architectures are {', '.join(known)}."
        )
    inherited, direct = read_config(PACKAGED_DIR / "model" / f"{name}.yaml")
    return inherited | direct


def _resolve_values(layer: Layer, where: str) -> dict[str, Any]:
    """Parse every key's value and resolve `${...}`. `where` names the file in errors."""
    pending = {name: value for name, value in layer.items() if "${" in str(value)}
    values = {name: key.default for name, key in KEYS.items()}
    for name, value in layer.items():
        if name not in pending:
            values[name] = parse_value(KEYS[name], value, name + where)
    if not pending:
        return values

    from omegaconf import OmegaConf  # Slow to import, and --help does without.
    from omegaconf.errors import OmegaConfBaseException

    tree = OmegaConf.create(nest({name: escape(value) for name, value in values.items()}))
    try:
        for name, value in pending.items():
            OmegaConf.update(tree, name, value, merge=False)
        for name in pending:
            resolved = OmegaConf.select(tree, name)
            if OmegaConf.is_config(resolved):
                resolved = OmegaConf.to_container(resolved, resolve=True)
            values[name] = parse_value(KEYS[name], resolved, name + where)
    except OmegaConfBaseException as error:
        raise UserError(
            f"{name}{where} is {pending[name]!r}, which cannot be resolved: "
            f"{str(error).splitlines()[0]}. ${{section.key}} stands for another key; "
            "write \\${ for the text."
        ) from None
    return values
