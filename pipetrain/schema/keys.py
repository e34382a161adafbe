"""The settings as one table of dotted keys, each able to check a value."""

import copy
import dataclasses
import difflib
import math
import reprlib
import shlex
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from pipetrain.errors import UserError, did_you_mean
from pipetrain.schema.corpora import EXAMPLE, check_corpus
from pipetrain.schema.option import Tag
from pipetrain.schema.sections import Config

_LARGEST = 2**63 - 1  # Whole numbers end up in int64 tensors.
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_PLURALS = {
    int: "whole numbers",
    float: "numbers",
    str: "names",
    dict: f"corpora such as `{EXAMPLE}`",
}


@dataclasses.dataclass(frozen=True)
class Key:
    """One setting, with the properties that its `option` declares."""

    name: str  # section.field
    default: Any
    help: str
    tags: Tag
    flags: tuple[str, ...]
    kind: type  # of the value, or of each entry of a list
    is_list: bool
    choices: tuple[str, ...]
    synonyms: Mapping[str, str] = dataclasses.field(hash=False)
    low: float | None
    above: float | None
    high: float | None
    optimizers: tuple[str, ...]
    schedules: tuple[str, ...]

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]

    @property
    def field(self) -> str:
        return self.name.partition(".")[2]

    @property
    def is_switch(self) -> bool:
        """Return whether the key's flag stands alone, without a value."""
        return self.kind is bool and not self.choices

    @property
    def is_file_list(self) -> bool:
        """Return whether the key names files, which may have spaces and may come flag by flag."""
        return self.is_list and self.kind is str and self.has(Tag.PATH)

    @property
    def is_public(self) -> bool:
        """Return whether the value may leave the machine. Free text may hold a path or a secret."""
        return self.kind in (bool, int, float) or bool(self.choices)

    @property
    def expected(self) -> str:
        """Describe in words the values that the key takes."""
        words = [repr(word) if " " in word else word for word in self.choices]
        if self.kind is str and words:
            return ", ".join(words[:-1]) + " or " + words[-1] if words[1:] else words[0]
        noun = f"a list of {_PLURALS[self.kind]}" if self.is_list else _NOUNS[self.kind]
        if self.high is not None and self.above is not None:
            noun += f" above {self.above} and at most {self.high}"
        elif self.high is not None:
            noun += f" from {self.low} to {self.high}"
        elif self.low is not None:
            noun += f" of at least {self.low}"
        elif self.above is not None:
            noun += f" above {self.above}"
        return f"{noun}, or {' or '.join(words)}" if words else noun

    def has(self, tags: Tag) -> bool:
        """Return whether the key has any of these tags."""
        return bool(self.tags & tags)

    def get(self, config: Config) -> Any:
        return getattr(getattr(config, self.section), self.field)

    def as_flag(self, value: Any) -> str:
        """Return the shell words that give the key this value."""
        if self.is_switch:
            return self.flags[0] if value else f"{self.flags[0]}=false"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"{self.flags[0]} {shlex.quote(text.lower() if isinstance(value, bool) else text)}"

    def refuse(self, value: Any, label: str | None = None, advice: str = "") -> NoReturn:
        """Raise the error for a value that the key does not take."""
        shown = "empty" if value is None or value in ("", []) else reprlib.repr(value)
        raise UserError(f"{label or self.name} is {shown}, but must be {self.expected}.{advice}")

    def check(self, value: Any, label: str | None = None) -> Any:
        """Return the value if it has this key's type and range. `label` names it in the error."""
        if (value is None and self.default is None) or value in self.choices:
            return value
        if not self.is_list:
            if self._fits(value):
                return self.kind(value)
        elif self.kind is dict:
            if isinstance(value, list) and value:
                names = (f"entry {n + 1} of {label or self.name}" for n in range(len(value)))
                return list(map(check_corpus, value, names))
        elif isinstance(value, list | tuple) and value and all(map(self._fits, value)):
            return [self.kind(entry) for entry in value]
        advice = did_you_mean(value, self.choices) if isinstance(value, str) else ""
        self.refuse(value, label, advice)

    def _fits(self, value: Any) -> bool:
        """Return whether a value, or one entry of a list, has the key's type and range."""
        if self.kind is bool or isinstance(value, bool):
            return self.kind is type(value)
        if self.kind is str:
            return (
                isinstance(value, str)
                and not self.choices
                and (value != "" or self.has(Tag.MAY_BE_EMPTY))
            )
        return (
            isinstance(value, int | float)
            and (self.kind is float or isinstance(value, int))
            and (abs(value) <= _LARGEST if isinstance(value, int) else math.isfinite(value))
            and (self.low is None or value >= self.low)
            and (self.above is None or value > self.above)
            and (self.high is None or value <= self.high)
        )


def _declared_keys() -> Iterator[Key]:
    """Yield a Key for each field of each section."""
    for section, defaults in vars(Config()).items():
        for field in dataclasses.fields(defaults):
            declared = dict(field.metadata)
            kind: Any = declared.pop("kind") or field.type
            if isinstance(kind, types.UnionType):
                kind = typing.get_args(kind)[0]
            is_list = typing.get_origin(kind) is list
            if declared["flags"] is None:
                declared["flags"] = ("--" + field.name.replace("_", "-"),)
            yield Key(
                name=f"{section}.{field.name}",
                default=getattr(defaults, field.name),
                kind=typing.get_args(kind)[0] if is_list else kind,
                is_list=is_list,
                **declared,
            )


KEYS = {key.name: key for key in _declared_keys()}
SECTIONS = {name: str(section.__doc__) for name, section in vars(Config()).items()}
"""Each section's title in --help, by the section's name."""


def keys_with(tags: Tag) -> frozenset[str]:
    """Return the dotted names of the keys that have any of these tags."""
    return frozenset(key.name for key in KEYS.values() if key.has(tags))


def fields_with(tags: Tag) -> list[str]:
    """Return the same keys as `keys_with`, without their sections and in the order declared."""
    return [key.field for key in KEYS.values() if key.has(tags)]


def find_key(name: str) -> Key:
    """Return the key of that name, or raise an error that suggests the nearest key or flag."""
    if name in KEYS:
        return KEYS[name]
    by_field = {key.field: key.name for key in KEYS.values()}
    for key in KEYS.values():
        by_field |= {flag.lstrip("-").replace("-", "_"): key.name for flag in key.flags}
    field = name.rpartition(".")[2].replace("-", "_").lower()
    nearest = difflib.get_close_matches(field, by_field, n=1)
    advice = f" Did you mean {by_field[nearest[0]]}?" if nearest else did_you_mean(name, KEYS)
    raise UserError(f"there is no key {name}.{advice or ' --print-config shows every key.'}")


def flatten(tree: Any) -> dict[str, Any]:
    """Turn {section: {field: value}} into {dotted key: value}, and refuse what is not a key."""
    if not isinstance(tree, Mapping):
        raise UserError(
            f"expected sections such as `model:` that hold keys, but found {reprlib.repr(tree)}."
        )
    flat: dict[str, Any] = {}
    for name, content in tree.items():
        if isinstance(content, Mapping) and name not in KEYS:
            entries = {f"{name}.{field}": value for field, value in content.items()}
        elif name not in SECTIONS:
            entries = {str(name): content}
        elif content is None:
            continue
        else:
            example = next(key for key in KEYS.values() if key.section == name)
            raise UserError(
                f"{name} is {reprlib.repr(content)}, but must be a section of keys, "
                f"such as {example.name}."
            )
        for dotted, value in entries.items():
            if dotted not in KEYS and isinstance(value, Mapping) and value:
                dotted += f".{next(iter(value))}"  # Nested too deep: name the key further in.
            if find_key(dotted).name in flat:
                raise UserError(f"{dotted} is set twice. Keep one.")
            flat[dotted] = value
    return flat


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy of `config` in which these dotted keys have these values, unchecked."""
    config = copy.deepcopy(config)
    for name, value in settings.items():
        setattr(getattr(config, KEYS[name].section), KEYS[name].field, value)
    return config


def nest(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn {dotted key: value} into {section: {field: value}}."""
    tree: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        tree.setdefault(KEYS[name].section, {})[KEYS[name].field] = value
    return tree


def public_settings(config: Config) -> dict[str, dict[str, Any]]:
    """Return the settings that may leave the machine, by section."""
    return nest({key.name: key.get(config) for key in KEYS.values() if key.is_public})
