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


def container_items(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items by position, key or attribute, or None for anything else."""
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


def rebuild_container(value: Any, parts: Mapping[Any, Any]) -> Any:
    """Return a container of the same type as `value` that holds `parts` instead."""
    if isinstance(value, tuple | list):
        items = list(parts.values())
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    rebuilt = copy.copy(value)
    # A frozen dataclass refuses `setattr`.
    put: Any = type(value).__setitem__ if isinstance(value, dict) else object.__setattr__
    for key, part in parts.items():
        put(rebuilt, key, part)
    return rebuilt


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of a nested value with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if (parts := container_items(value)) is None:
        return value
    return rebuild_container(
        value, {key: map_tensors(function, part) for key, part in parts.items()}
    )


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything in a nested value that is not a container."""
    if isinstance(value, Tensor) or (parts := container_items(value)) is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves(part)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a nested value, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def hidden_tensors(value: Any) -> Iterator[tuple[Any, Tensor]]:
    """Yield each tensor that `map_tensors` does not reach, after the object that holds it."""
    for holder in leaves(value):
        if isinstance(holder, Tensor):
            continue
        waiting, seen = [holder], set()
        while waiting:
            if id(item := waiting.pop()) in seen or isinstance(item, type | ModuleType):
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                yield holder, item
            elif isinstance(item, FunctionType):  # A function's globals lead to the whole program.
                waiting += [*(item.__closure__ or ()), *(item.__defaults__ or ())]
            else:
                waiting += gc.get_referents(item)
