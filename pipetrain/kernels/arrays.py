"""Memory as a kernel sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pipetrain.kernels.language import (
    LANES,
    Number,
    Value,
    call,
    constant,
    counting,
    emit,
    loop,
    reserve_scratch,
    type_of,
    when,
    where,
    write,
)

BFLOAT16 = "i16"


class Span(NamedTuple):
    """The index of a vector."""

    start: Number
    mask: Value | None = None
    """Where it is false, zeros are read and nothing is written."""
    lanes: int = LANES

    @staticmethod
    def within(start: Number, stop: Number, lanes: int = LANES) -> "Span":
        return Span(start, counting(lanes) < (constant(stop) - start).to("i32", "trunc"), lanes)

    @property
    def places(self) -> Value:
        """As 32-bit integers."""
        return counting(self.lanes) + constant(self.start).to("i32", "trunc")

    def only(self, values: Value, other: float) -> Value:
        """With `other` past the end."""
        return values if self.mask is None else where(self.mask, values, other)


def across(length: Number, lanes: int = LANES) -> Iterator[Span]:
    """A loop over whole vectors, and then the rest."""
    whole = length // lanes * lanes
    for start in loop(0, whole, lanes):
        yield Span(start, None, lanes)
    if isinstance(length, Value) or length % lanes:
        with when(constant(length) > whole):
            yield Span.within(whole, length, lanes)


def unrolled(length: int) -> list[Span]:
    """The same vectors with no loop, for a short length."""
    starts = range(0, length, LANES)
    return [Span(at) if at + LANES <= length else Span.within(at, length) for at in starts]


@dataclass(frozen=True)
class Array:
    """A flat tensor. A number indexes one element and a Span a vector. Nothing checks bounds."""

    pointer: Value
    kind: str = "float"

    @staticmethod
    def scratch(size: int) -> "Array":
        """Floats for one thread, with no first value."""
        return Array(reserve_scratch(4 * size))

    def __add__(self, offset: Number) -> "Array":
        moved = emit(f"getelementptr {self.kind}, {self.pointer}, {constant(offset)}", "ptr")
        return Array(moved, self.kind)

    def __getitem__(self, index: Number | Span) -> Value:
        start, mask, lanes = index if isinstance(index, Span) else (index, None, 0)
        place = (self + start).pointer
        if mask is None:
            found = emit(f"load {type_of(self.kind, lanes)}, {place}, align 1", self.kind, lanes)
        else:
            zeros = constant(0, self.kind).spread(lanes)
            found = call("masked.load", self.kind, lanes, place, _UNALIGNED, mask, zeros)
        if self.kind == BFLOAT16:
            return (found.to("i32", "zext") << 16).to("float", "bitcast")
        return found

    def __setitem__(self, index: Number | Span, number: Number) -> None:
        start, mask, lanes = index if isinstance(index, Span) else (index, None, 0)
        place, value = (self + start).pointer, constant(number).spread(lanes)
        if self.kind == BFLOAT16:
            value = _rounded(value)
        if mask is None:
            write(f"store {value}, {place}, align 1")
        else:
            call("masked.store", "void", 0, value, place, _UNALIGNED, mask)

    def prefetch(self) -> None:
        to_read, keep, data = (constant(number, "i32") for number in (0, 3, 1))
        call("prefetch", "void", 0, self.pointer, to_read, keep, data)


_UNALIGNED = Value("1", "i32")


def _rounded(value: Value) -> Value:
    """To the nearest bfloat16, and to the even one of two."""
    bits = value.to("i32", "bitcast")
    upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(value.equals(value), upper, 0x7FC0).to(BFLOAT16, "trunc")
