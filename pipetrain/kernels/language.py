"""Numbers and control flow for kernels.

A kernel's function runs once, and every operation on a `Value` writes a line of LLVM IR. So
Python's own `if` and `for` choose and unroll code, while `when` and `loop` become part of it.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import count

VECTOR_WIDTH = 16
"""Floats in a vector. LLVM splits it where registers are narrower, and the results are the same."""
ALIGNMENT = 64  # Bytes.


@dataclass
class FunctionBody:
    """The IR of the kernel that is being written."""

    declarations: set[str] = field(default_factory=set)
    allocas: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    name_counter: Iterator[int] = field(default_factory=count)


CURRENT_BODY = ContextVar[FunctionBody]("current_body")


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector in the IR. Arithmetic broadcasts a scalar to the other's width."""

    name: str
    dtype: str  # float, ptr, or an integer type such as i64
    width: int = 0  # 0 for a scalar

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use when() or where()")

    def _binary(self, on_floats: str, on_integers: str, other: "Number") -> "Value":
        """Emit the instruction that suits this value's type."""
        left, right = broadcast_all(self, other)
        instruction = on_floats if self.dtype == "float" else on_integers
        dtype = "i1" if "cmp" in instruction else self.dtype
        return emit(f"{instruction} {left}, {right.name}", dtype, left.width)

    __add__ = __radd__ = partialmethod(_binary, "fadd", "add")
    __sub__ = partialmethod(_binary, "fsub", "sub")
    __mul__ = __rmul__ = partialmethod(_binary, "fmul", "mul")
    __truediv__ = __floordiv__ = partialmethod(_binary, "fdiv", "sdiv")
    __mod__ = partialmethod(_binary, "frem", "srem")
    __and__ = partialmethod(_binary, "", "and")
    __xor__ = partialmethod(_binary, "", "xor")
    __lshift__ = partialmethod(_binary, "", "shl")
    __rshift__ = partialmethod(_binary, "", "lshr")
    __lt__ = partialmethod(_binary, "fcmp olt", "icmp slt")
    __gt__ = partialmethod(_binary, "fcmp ogt", "icmp sgt")
    __ge__ = partialmethod(_binary, "fcmp oge", "icmp sge")
    equals = partialmethod(_binary, "fcmp oeq", "icmp eq")

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.dtype) / self

    def cast(self, dtype: str, instruction: str) -> "Value":
        """Convert with one of LLVM's cast instructions, such as `trunc` or `bitcast`."""
        return emit(f"{instruction} {self} to {llvm_type(dtype, self.width)}", dtype, self.width)

    def view(self, dtype: str) -> "Value":
        """Read a vector of integers as one of wider or narrower integers, as `Tensor.view` does."""
        width = self.width * int(self.dtype[1:]) // int(dtype[1:])
        return emit(f"bitcast {self} to {llvm_type(dtype, width)}", dtype, width)

    def element(self, index: "Number") -> "Value":
        return emit(f"extractelement {self}, {constant(index)}", self.dtype)

    def broadcast(self, width: int) -> "Value":
        """Return a vector of this scalar's copies."""
        if self.width == width:
            return self
        first = emit(f"insertelement <1 x {self.dtype}> poison, {self}, i32 0", self.dtype, 1)
        return shuffle(first, first, [0] * width)


Number = Value | float


def llvm_type(dtype: str, width: int) -> str:
    return f"<{width} x {dtype}>" if width else dtype


def _new_name() -> str:
    return f"v{next(CURRENT_BODY.get().name_counter)}"


def write(line: str) -> None:
    """Append a line of IR to the kernel."""
    CURRENT_BODY.get().lines.append(line)


def emit(instruction: str, dtype: str, width: int = 0) -> Value:
    """Append an instruction to the kernel, and return its result."""
    result = Value(f"%{_new_name()}", dtype, width)
    write(f"{result.name} = {instruction}")
    return result


def constant(number: Number, dtype: str | None = None) -> Value:
    """Turn a Python number into a Value, by default of float32 or int64."""
    if isinstance(number, Value):
        return number
    dtype = dtype or ("float" if isinstance(number, float) else "i64")
    if dtype != "float":
        return Value(str(number), dtype)
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return Value(f"0x{struct.pack('>d', rounded).hex()}", dtype)


def broadcast_all(*numbers: Number) -> list[Value]:
    """Return the numbers as Values of one type and width."""
    values = [number for number in numbers if isinstance(number, Value)]
    dtype = values[0].dtype if values else None
    width = max((value.width for value in values), default=0)
    return [constant(number, dtype).broadcast(width) for number in numbers]


def intrinsic(function: str, dtype: str, width: int, *arguments: Value) -> Value:
    """Call the LLVM intrinsic of this name, whose result has `dtype` and `width`."""
    overload = ".".join([function, *(f"v{a.width}{a.dtype}" for a in arguments), dtype])
    return exact_intrinsic(overload, dtype, width, *arguments)


def exact_intrinsic(function: str, dtype: str, width: int, *arguments: Value) -> Value:
    """Call an intrinsic by its whole name, as those of one instruction set must be."""
    name = f"@llvm.{function}"
    result, types = llvm_type(dtype, width), ", ".join(argument.type for argument in arguments)
    CURRENT_BODY.get().declarations.add(f"declare {result} {name}({types})")
    instruction = f"call {result} {name}({', '.join(map(str, arguments))})"
    if dtype != "void":
        return emit(instruction, dtype, width)
    write(instruction)
    return Value("", dtype)


def shuffle(first: Value, second: Value, indices: Sequence[int]) -> Value:
    """Pick elements from two vectors laid end to end."""
    mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
    return emit(f"shufflevector {first}, {second}, {mask}", first.dtype, len(indices))


def arange(width: int = VECTOR_WIDTH) -> Value:
    """Return the int32 vector 0, 1, 2 and so on."""
    return Value(f"<{', '.join(f'i32 {index}' for index in range(width))}>", "i32", width)


def int32(number: Number) -> Value:
    """Return the low 32 bits of a 64-bit integer."""
    return constant(number).cast("i32", "trunc")


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    """Choose element by element, as `torch.where` does."""
    choices = broadcast_all(if_true, if_false)
    if_true, if_false = (value.broadcast(value.width or condition.width) for value in choices)
    return emit(f"select {condition}, {if_true}, {if_false}", if_true.dtype, if_true.width)


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, initial: Number, width: int = 0) -> None:
        self._initial = constant(initial).broadcast(width or constant(initial).width)
        self._pointer = Value(f"%{_new_name()}", "ptr")
        alloca = f"{self._pointer.name} = alloca {self._initial.type}, align {ALIGNMENT}"
        CURRENT_BODY.get().allocas.append(alloca)
        self.value = self._initial

    @property
    def value(self) -> Value:
        like = self._initial
        return emit(f"load {like.type}, {self._pointer}", like.dtype, like.width)

    @value.setter
    def value(self, new: Value) -> None:
        write(f"store {new}, {self._pointer}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit an `if` around the body of the `with`."""
    inside, after = _new_name(), _new_name()
    write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    write(f"br label %{after}\n{after}:")


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """Emit a loop over a range. Python runs the body once, and must not leave it early."""
    counter, test, body, after = Variable(start), _new_name(), _new_name(), _new_name()
    write(f"br label %{test}\n{test}:")
    index = counter.value
    write(f"br {index < stop}, label %{body}, label %{after}\n{body}:")
    yield index
    counter.value = index + step
    write(f"br label %{test}\n{after}:")
