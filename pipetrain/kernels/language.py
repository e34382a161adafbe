"""Numbers and control flow for kernels.

A kernel's function runs once, and every operation on a `Value` writes a line of LLVM's assembly.
So Python's own `if` and `for` choose and unroll code, while `when` and `loop` become part of it.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import count

LANES = 16
"""Floats in a vector. LLVM splits it where registers are narrower, and the results are the same."""
ALIGNMENT = 64  # Bytes.
SCRATCH = "%scratch"
"""The name of the pointer to the running thread's scratch memory."""


@dataclass
class Listing:
    """The function that is being written."""

    declarations: set[str] = field(default_factory=set)
    stack: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    lines: list[str] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)


LISTING = ContextVar[Listing]("listing")


@dataclass(frozen=True, eq=False)
class Value:
    """One number or a vector. In arithmetic, a single number stands for a vector of its copies."""

    name: str
    kind: str  # float, ptr, or an integer such as i64
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use when() or where()")

    def _apply(self, on_floats: str, on_integers: str, other: "Number") -> "Value":
        left, right = alike(self, other)
        operation = on_floats if self.kind == "float" else on_integers
        kind = "i1" if "cmp" in operation else self.kind
        return emit(f"{operation} {left}, {right.name}", kind, left.lanes)

    __add__ = __radd__ = partialmethod(_apply, "fadd", "add")
    __sub__ = partialmethod(_apply, "fsub", "sub")
    __mul__ = __rmul__ = partialmethod(_apply, "fmul", "mul")
    __truediv__ = __floordiv__ = partialmethod(_apply, "fdiv", "sdiv")
    __mod__ = partialmethod(_apply, "frem", "srem")
    __and__ = partialmethod(_apply, "", "and")
    __xor__ = partialmethod(_apply, "", "xor")
    __lshift__ = partialmethod(_apply, "", "shl")
    __rshift__ = partialmethod(_apply, "", "lshr")
    __lt__ = partialmethod(_apply, "fcmp olt", "icmp slt")
    __gt__ = partialmethod(_apply, "fcmp ogt", "icmp sgt")
    __ge__ = partialmethod(_apply, "fcmp oge", "icmp sge")
    equals = partialmethod(_apply, "fcmp oeq", "icmp eq")

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.kind) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.kind) / self

    def to(self, kind: str, how: str) -> "Value":
        """`how` is LLVM's word for the conversion."""
        return emit(f"{how} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        first = emit(f"insertelement <1 x {self.kind}> poison, {self}, i32 0", self.kind, 1)
        return shuffle(first, first, [0] * lanes)


Number = Value | float


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def new_name() -> str:
    return f"v{next(LISTING.get().numbers)}"


def write(line: str) -> None:
    LISTING.get().lines.append(line)


def emit(operation: str, kind: str, lanes: int = 0) -> Value:
    result = Value(f"%{new_name()}", kind, lanes)
    write(f"{result.name} = {operation}")
    return result


def constant(number: Number, kind: str | None = None) -> Value:
    if isinstance(number, Value):
        return number
    kind = kind or ("float" if isinstance(number, float) else "i64")
    if kind != "float":
        return Value(str(number), kind)
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return Value(f"0x{struct.pack('>d', rounded).hex()}", kind)


def alike(*numbers: Number) -> list[Value]:
    values = [number for number in numbers if isinstance(number, Value)]
    kind, lanes = values[0].kind if values else None, max((v.lanes for v in values), default=0)
    return [constant(number, kind).spread(lanes) for number in numbers]


def call(function: str, kind: str, lanes: int, *arguments: Value) -> Value:
    """One of LLVM's own functions. Its name needs no suffix for the types, which LLVM adds."""
    name = ".".join([f"@llvm.{function}", *(f"v{a.lanes}{a.kind}" for a in arguments), kind])
    result, types = type_of(kind, lanes), ", ".join(argument.type for argument in arguments)
    LISTING.get().declarations.add(f"declare {result} {name}({types})")
    operation = f"call {result} {name}({', '.join(map(str, arguments))})"
    if kind != "void":
        return emit(operation, kind, lanes)
    write(operation)
    return Value("", kind)


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """`picks` counts through the lanes of both."""
    order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    return emit(f"shufflevector {first}, {second}, {order}", first.kind, len(picks))


def counting(lanes: int = LANES) -> Value:
    return Value(f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", "i32", lanes)


def where(condition: Value, chosen: Number, other: Number) -> Value:
    chosen, other = (v.spread(v.lanes or condition.lanes) for v in alike(chosen, other))
    return emit(f"select {condition}, {chosen}, {other}", chosen.kind, chosen.lanes)


def reserve(type: str) -> Value:
    """Room for one value on the thread's stack."""
    pointer = Value(f"%{new_name()}", "ptr")
    LISTING.get().stack.append(f"{pointer.name} = alloca {type}, align {ALIGNMENT}")
    return pointer


def reserve_scratch(size: int) -> Value:
    """So many bytes of the thread's scratch memory. A thread's stack may be too small for them."""
    listing = LISTING.get()
    start = listing.scratch_bytes
    listing.scratch_bytes += -(-size // ALIGNMENT) * ALIGNMENT
    return emit(f"getelementptr i8, ptr {SCRATCH}, i64 {start}", "ptr")


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, first: Number, lanes: int = 0) -> None:
        self._like = constant(first).spread(lanes or constant(first).lanes)
        self._place = reserve(self._like.type)
        self.value = self._like

    @property
    def value(self) -> Value:
        return emit(f"load {self._like.type}, {self._place}", self._like.kind, self._like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        write(f"store {new}, {self._place}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = new_name(), new_name()
    write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    write(f"br label %{after}\n{after}:")


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """As `range`. The body is written once, and must not be left early."""
    counter, test, body, after = Variable(start), new_name(), new_name(), new_name()
    write(f"br label %{test}\n{test}:")
    index = counter.value
    write(f"br {index < stop}, label %{body}, label %{after}\n{body}:")
    yield index
    counter.value = index + step
    write(f"br label %{test}\n{after}:")
