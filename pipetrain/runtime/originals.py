"""The values that quantised matrices were loaded from, which are what a checkpoint stores."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pipetrain.runtime.tensors import TensorSource, TensorSpec

_NARROW_TYPES = torch.bfloat16, torch.float16


class Originals:
    """Lets the leader read those values again from where it found them. None is held in memory."""

    def __init__(self, source: TensorSource) -> None:
        self._source, self._is_narrow = source, False

    def read(self) -> TensorSource:
        """Return the values, each matrix in 16 bits if those hold it exactly."""
        if not self._is_narrow:
            self.move_to(_narrowed(self._source))
        return self._source

    def move_to(self, copy: TensorSource) -> None:
        """From now on, read from this copy of what `read` gave, and let go of the first source."""
        self._source = copy.without(copy.specs.keys() - self._source.specs.keys())
        self._is_narrow = True


def _narrowed(source: TensorSource) -> TensorSource:
    specs = {
        key: TensorSpec(spec.shape, _narrowest_type(source, key))
        for key, spec in source.specs.items()
    }

    def pieces(key: str) -> Iterator[Tensor]:
        return (piece.to(specs[key].dtype) for piece in source.pieces(key))

    return TensorSource(specs, pieces)


def _narrowest_type(source: TensorSource, key: str) -> torch.dtype:
    stored = source.specs[key].dtype
    if stored in _NARROW_TYPES:
        return stored
    for dtype in _NARROW_TYPES:
        if all(piece.to(dtype).to(stored).equal(piece) for piece in source.pieces(key)):
            return dtype
    return stored
