"""Named tensors that are read a piece at a time, so that nobody has to hold them all."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape

PIECE_ELEMENTS = 1 << 19
"""Elements in every piece of a tensor but its last."""


class TensorSpec(NamedTuple):
    """A tensor's shape and type."""

    shape: Shape
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "TensorSpec":
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def starts(self) -> range:
        """The offset of each piece, in elements."""
        return range(0, self.size, PIECE_ELEMENTS)


@dataclass(frozen=True)
class TensorSource:
    """Named tensors from a file, an engine's lanes or another tool's model, read piece by piece."""

    specs: Mapping[str, TensorSpec]
    pieces: Callable[[str], Iterator[Tensor]]
    """Yields a tensor's elements in order, as flat tensors on the CPU that must not be changed."""

    @staticmethod
    def lazy(specs: Mapping[str, TensorSpec], read: Callable[[str], Tensor]) -> "TensorSource":
        """Make a source from a function that returns one whole tensor."""

        def pieces(key: str) -> Iterator[Tensor]:
            flat = read(key).detach().flatten()
            for start in specs[key].starts:
                yield flat[start : start + PIECE_ELEMENTS].to("cpu", specs[key].dtype)

        return TensorSource(specs, pieces)

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "TensorSource":
        """Make a source from tensors that are in memory."""
        return TensorSource.lazy(
            {k: TensorSpec.of(t) for k, t in tensors.items()}, tensors.__getitem__
        )

    def read(self, key: str) -> Tensor:
        """Return one whole tensor, on the CPU."""
        spec = self.specs[key]
        flat = torch.empty(spec.size, dtype=spec.dtype)
        for start, piece in zip(spec.starts, self.pieces(key), strict=True):
            flat[start : start + PIECE_ELEMENTS] = piece
        return flat.view(spec.shape)

    def with_prefix(self, *prefixes: str) -> "TensorSource":
        """Select the tensors whose keys start with one of the prefixes."""
        specs = {key: spec for key, spec in self.specs.items() if key.startswith(prefixes)}
        return TensorSource(specs, self.pieces)

    def without(self, keys: Container[str]) -> "TensorSource":
        """Leave out the tensors that have these keys."""
        specs = {key: spec for key, spec in self.specs.items() if key not in keys}
        return TensorSource(specs, self.pieces)

    def replace_prefix(self, old: str, new: str) -> "TensorSource":
        """Select the tensors whose keys start with `old`, and replace that prefix by `new`."""
        specs = {new + k.removeprefix(old): spec for k, spec in self.with_prefix(old).specs.items()}
        return TensorSource(specs, lambda key: self.pieces(old + key.removeprefix(new)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the specs: another process learns of the tensors, but cannot read them."""
        return TensorSource, (dict(self.specs), None)

    def __or__(self, other: "TensorSource") -> "TensorSource":
        """Merge two sources. As with dicts, `other` wins where both have a key."""
        return TensorSource(
            {**self.specs, **other.specs},
            lambda key: (other if key in other.specs else self).pieces(key),
        )


def split_into_pieces(parts: Iterable[Tensor], size: int = PIECE_ELEMENTS) -> Iterator[Tensor]:
    """Concatenate flat tensors, and yield pieces of `size` elements. The last may be shorter."""
    rest = torch.empty(0)
    for part in parts:
        rest = torch.cat([rest, part]) if len(rest) else part
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest
