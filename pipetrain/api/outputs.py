"""Joins the chunks' outputs as the unsplit model would have returned them.

Whatever grows with a chunk's rows is joined where it grows: a tensor along that dimension, a list
along its length. All else must be the same in every chunk.
"""

from collections.abc import Callable, Sequence
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.planning.blocks import describe_type
from pipetrain.runtime.values import CONTAINERS, container_items, rebuild_container


def join_outputs(outputs: Sequence[Any], rows: Sequence[int], trial: Callable[[int], Any]) -> Any:
    """Join the outputs of chunks with these numbers of rows.

    `trial(n)` runs the model on n rows. It shows what grows with the rows when all chunks have one
    size.
    """
    if len(outputs) == 1:
        return outputs[0]
    return _Joiner(rows).join("output", outputs, cache(lambda: trial(rows[0] + 1)))


class _Joiner:
    """Walks through the chunks' nested outputs side by side."""

    def __init__(self, rows: Sequence[int]) -> None:
        self._rows = list(rows)

    def join(self, name: str, values: Sequence[Any], trial: Callable[[], Any]) -> Any:
        """Join the chunks' values at one place in the output, which errors call `name`."""
        first = values[0]
        if any(type(value) is not type(first) for value in values):
            raise _join_error(name, "has another type in each chunk")
        if isinstance(first, Tensor | np.ndarray):
            return self._join_arrays(name, values, trial)
        if (parts := container_items(first)) is None:
            seen = self._evidence(values, trial, isinstance(first, Number))[0]
            if not all(value is first or value == first for value in seen):
                raise _join_error(
                    name, f"is {describe_type(first)} that differs from chunk to chunk"
                )
            return first
        if isinstance(first, tuple | list) and not hasattr(first, "_make"):
            seen, rows = self._evidence(values, trial, len(first) % self._rows[0] == 0)
            if _grows_with_rows([len(value) for value in seen], rows):
                return type(first)([item for value in values for item in value])
        columns: list[Any] = [container_items(value) for value in values]
        if any(column.keys() != parts.keys() for column in columns):
            raise _join_error(name, "has other parts in each chunk")

        def part(key: Any) -> Any:
            path = f"{name}[{key!r}]" if isinstance(first, tuple | list | dict) else f"{name}.{key}"
            items = [column[key] for column in columns]
            return self.join(path, items, lambda: (container_items(trial()) or {}).get(key))

        return rebuild_container(first, {key: part(key) for key in parts})

    def _join_arrays(self, name: str, values: Sequence[Any], trial: Callable[[], Any]) -> Any:
        """Concatenate tensors or arrays along the dimension that grows with the rows, if any."""
        first, size = values[0], self._rows[0]
        plain = first.shape[:1] == (size,) and size not in first.shape[1:]
        plain = plain and not _all_equal(values[:2])
        seen, rows = self._evidence(values, trial, not plain)
        shapes = [list(getattr(value, "shape", ())) for value in seen]
        if all(len(shape) == first.ndim for shape in shapes):
            sizes = list(zip(*shapes, strict=True))
            growing = [axis for axis, axis_sizes in enumerate(sizes) if len(set(axis_sizes)) > 1]
            if plain and len(set(rows)) == 1:
                growing = sorted({0, *growing})
            if growing == [0] or (len(growing) == 1 and _grows_with_rows(sizes[growing[0]], rows)):
                concatenate: Any = torch.cat if isinstance(first, Tensor) else np.concatenate
                return concatenate(values, growing[0])
            if not growing and _all_equal(seen):
                return first
        actual = " and ".join(dict.fromkeys(map(str, shapes)))
        raise _join_error(
            name, f"has shape {actual}, without one dimension that runs over the rows"
        )

    def _evidence(
        self, values: Sequence[Any], trial: Callable[[], Any], in_doubt: bool
    ) -> tuple[Sequence[Any], list[int]]:
        """Return the values to judge by and the rows of each, with a trial's if `in_doubt`.

        When all chunks have two rows, for example, two layers look like two rows.
        """
        if in_doubt and len(set(self._rows)) == 1:
            return [*values, trial()], [*self._rows, self._rows[0] + 1]
        return values, self._rows


def _all_equal(arrays: Sequence[Any]) -> bool:
    return all(a.shape == arrays[0].shape and (a == arrays[0]).all() for a in arrays[1:])


def _grows_with_rows(sizes: Sequence[int], rows: Sequence[int]) -> bool:
    """Return whether the sizes differ, and do so in proportion to the rows."""
    pairs = zip(sizes, rows, strict=True)
    return len(set(sizes)) > 1 and all(size * rows[0] == sizes[0] * count for size, count in pairs)


def _join_error(name: str, trouble: str) -> UserError:
    """Return the error for an output that cannot be joined. `trouble` follows its name."""
    return UserError(
        f"the model's {name} {trouble}, so the chunks cannot be joined. Return tensors with an "
        f"entry for each row, alone or in {CONTAINERS}, or use chunks=1."
    )
