"""Values that pass between blocks: tensors, alone or in tuples, lists, dicts and dataclasses."""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

CONTAINERS = "a tuple, list, dict or dataclass"


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by position, key or attribute; None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if is_dataclass(type(value)):
        names = [field.name for field in fields(value)] + list(getattr(value, "__dict__", ()))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def with_parts(value: Any, parts: Mapping[Any, Any]) -> Any:
    """A container of the same type."""
    if isinstance(value, tuple | list):
        items = list(parts.values())
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    twin = copy.copy(value)
    # A frozen dataclass refuses `setattr`.
    put: Any = type(value).__setitem__ if isinstance(value, dict) else object.__setattr__
    for key, part in parts.items():
        put(twin, key, part)
    return twin


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if (parts := parts_of(value)) is None:
        return value
    return with_parts(value, {key: map_tensors(function, part) for key, part in parts.items()})


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) or (parts := parts_of(value)) is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves(part)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def hidden_tensors(value: Any) -> Iterator[tuple[Any, Tensor]]:
    """Those that `map_tensors` does not reach, each with the object that holds it."""
    for holder in leaves(value):
        waiting, seen = [] if isinstance(holder, Tensor) else [holder], set()
        while waiting:
            if id(item := waiting.pop()) in seen or isinstance(item, type | ModuleType):
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                yield holder, item
            elif isinstance(item, FunctionType):  # Its globals lead to the whole program.
                waiting += [*(item.__closure__ or ()), *(item.__defaults__ or ())]
            else:
                waiting += gc.get_referents(item)
