"""The classes that a message between ranks may name, and how their objects are taken apart.

A class is looked up among the modules that are loaded already. Its object is made empty and then
filled, so none of the class's own code runs.
"""

import sys
from collections import OrderedDict, defaultdict
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

# The built-in classes that records derive from. A subclass comes before its base.
_BASES: tuple[Any, ...] = (tuple, list, OrderedDict, defaultdict, dict, SimpleNamespace, object)
_COMMON = (OrderedDict, defaultdict, SimpleNamespace)


def find_class(module: str, name: str) -> Any:
    """Return the class that a loaded module defines under this name, or None."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        try:  # `getattr` would let a lazy module import something.
            found = object.__getattribute__(found, "__dict__")[part]
        except (AttributeError, KeyError):
            return None
    is_class = issubclass(type(found), type)
    return found if is_class and (found.__module__, found.__qualname__) == (module, name) else None


def is_ours(cls: type) -> bool:
    """Return whether pipetrain defines the class."""
    return cls.__module__.startswith("pipetrain.")


@cache
def is_record(cls: type, user_types: bool) -> bool:
    """Return whether objects of this class may travel.

    pipetrain's own classes may. With `user_types`, so may anyone's enums and containers.
    """
    if find_class(cls.__module__, cls.__qualname__) is not cls or hasattr(cls, "__del__"):
        return False
    if issubclass(cls, Enum) or is_dataclass(cls) or _base(cls) is not object:
        return user_types or is_ours(cls) or cls in _COMMON
    markers = ("abc", "typing")  # Such as ABC and Protocol, which add no state.
    return is_ours(cls) and all(is_ours(b) or b.__module__ in markers for b in cls.__mro__[:-1])


def take_apart(record: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return a record's items and its attributes. A dict's items are keys and values in turn."""
    cls: type = type(record)
    if isinstance(record, Enum):
        return [record.name], {}
    items: list[Any] = []
    if isinstance(record, tuple | list):
        items = list(record)
    elif isinstance(record, dict):
        items = [part for pair in record.items() for part in pair]
    elif is_ours(cls) and is_dataclass(cls) and "__reduce__" in vars(cls):
        # Such a class says which values its fields have in another process.
        names = [field.name for field in fields(cls)]
        return [], dict(zip(names, record.__reduce__()[1], strict=False))
    attributes = {name: getattr(record, name) for name in _slots(cls) if hasattr(record, name)}
    for name, value in getattr(record, "__dict__", {}).items():
        if name not in _caches(cls):
            attributes[name] = value
    return items, attributes


def put_together(cls: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    """Return the record that `take_apart` turned into these items and attributes."""
    if issubclass(cls, Enum):
        return cls.__members__[items[0]]
    base = _base(cls)
    if cls.__module__ == "torch.return_types":  # These are written in C, and only they make theirs.
        return cls(items)
    if base is tuple:
        if len(items) != len(getattr(cls, "_fields", items)):
            raise ValueError(f"{len(items)} values for {cls.__name__}{cls._fields}")
        record = tuple.__new__(cls, items)
    else:
        record = base.__new__(cls)
        if base is list:
            list.extend(record, items)
        elif issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(record, key, value)
    for name, value in attributes.items():
        if name in _slots(cls):
            _slots(cls)[name].__set__(record, value)
        else:
            object.__getattribute__(record, "__dict__")[name] = value
    return record


@cache
def _base(cls: type) -> Any:
    return next(base for base in _BASES if issubclass(cls, base))


@cache
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    """Return the attributes that an object keeps outside its `__dict__`, by name."""
    if issubclass(cls, tuple):
        return {}
    return {
        name: member
        for name, member in _members(cls).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }


@cache
def _caches(cls: type) -> frozenset[str]:
    """Return the names of the cached properties, which a receiver computes for itself."""
    return frozenset(n for n, m in _members(cls).items() if isinstance(m, cached_property))


def _members(cls: type) -> dict[str, Any]:
    return {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
