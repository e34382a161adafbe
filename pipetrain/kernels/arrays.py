"""Memory as a kernel sees it: flat arrays, read and written a scalar or a vector at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pipetrain.kernels.language import (
    VECTOR_WIDTH,
    Number,
    Value,
    arange,
    constant,
    emit,
    int32,
    intrinsic,
    llvm_type,
    loop,
    when,
    where,
    write,
)

BFLOAT16 = "i16"
_UNALIGNED = Value("1", "i32")


class VectorIndex(NamedTuple):
    """An index that selects `width` neighbouring elements of an Array."""

    start: Number
    mask: Value | None = None
    """Where the mask is false, zeros are read and nothing is written."""
    width: int = VECTOR_WIDTH

    @staticmethod
    def bounded(start: Number, stop: Number, width: int = VECTOR_WIDTH) -> "VectorIndex":
        """Return an index that masks the elements from `stop` on."""
        return VectorIndex(start, arange(width) < int32(constant(stop) - start), width)

    @property
    def offsets(self) -> Value:
        """Each selected element's offset in the array, as int32."""
        return arange(self.width) + int32(self.start)

    def fill_masked(self, values: Value, fill: float) -> Value:
        """Replace the values of the masked elements by `fill`."""
        return values if self.mask is None else where(self.mask, values, fill)


def vector_loop(length: Number, width: int = VECTOR_WIDTH) -> Iterator[VectorIndex]:
    """Loop over `length` elements in whole vectors, and then over the rest with a mask."""
    whole = length // width * width
    for start in loop(0, whole, width):
        yield VectorIndex(start, None, width)
    if isinstance(length, Value) or length % width:
        with when(constant(length) > whole):
            yield VectorIndex.bounded(whole, length, width)


def unrolled_vectors(length: int) -> list[VectorIndex]:
    """Return the indices that `vector_loop` would yield, for a length known when compiling."""
    return [
        VectorIndex(start) if start + VECTOR_WIDTH <= length else VectorIndex.bounded(start, length)
        for start in range(0, length, VECTOR_WIDTH)
    ]


@dataclass(frozen=True)
class Array:
    """A pointer to elements. bfloat16 is converted on each access, and no bounds are checked."""

    pointer: Value
    dtype: str = "float"

    def __add__(self, offset: Number) -> "Array":
        moved = emit(f"getelementptr {self.dtype}, {self.pointer}, {constant(offset)}", "ptr")
        return Array(moved, self.dtype)

    def __getitem__(self, index: Number | VectorIndex) -> Value:
        start, mask, width = index if isinstance(index, VectorIndex) else (index, None, 0)
        pointer = (self + start).pointer
        if mask is None:
            load = f"load {llvm_type(self.dtype, width)}, {pointer}, align 1"
            value = emit(load, self.dtype, width)
        else:
            zeros = constant(0, self.dtype).broadcast(width)
            value = intrinsic("masked.load", self.dtype, width, pointer, _UNALIGNED, mask, zeros)
        if self.dtype == BFLOAT16:
            return (value.cast("i32", "zext") << 16).cast("float", "bitcast")
        return value

    def __setitem__(self, index: Number | VectorIndex, number: Number) -> None:
        start, mask, width = index if isinstance(index, VectorIndex) else (index, None, 0)
        pointer, value = (self + start).pointer, constant(number).broadcast(width)
        if self.dtype == BFLOAT16:
            value = _round_to_bfloat16(value)
        if mask is None:
            write(f"store {value}, {pointer}, align 1")
        else:
            intrinsic("masked.store", "void", 0, value, pointer, _UNALIGNED, mask)

    def prefetch(self, level: int = 1) -> None:
        """Ask the processor to bring the first element into its cache of this level."""
        for_reading, keep, is_data = (constant(number, "i32") for number in (0, 4 - level, 1))
        intrinsic("prefetch", "void", 0, self.pointer, for_reading, keep, is_data)


class Matrix(NamedTuple):
    """Rows that lie `stride` elements apart. Calling it with a row's number gives that row."""

    start: Array
    stride: Number

    def __call__(self, row: Number) -> Array:
        return self.start + row * self.stride


def _round_to_bfloat16(value: Value) -> Value:
    """Round to the nearest bfloat16, ties to even, as torch does."""
    bits = value.cast("i32", "bitcast")
    upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(value.equals(value), upper, 0x7FC0).cast(BFLOAT16, "trunc")
