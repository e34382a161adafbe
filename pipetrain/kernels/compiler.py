"""Compiling a kernel, and running it on torch's own threads."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from pipetrain.kernels.arrays import BFLOAT16, Array
from pipetrain.kernels.language import (
    ALIGNMENT,
    LISTING,
    SCRATCH,
    Listing,
    Value,
    emit,
    when,
    write,
)

_ELEMENTS = {torch.float32: "float", torch.bfloat16: BFLOAT16, torch.int64: "i64", torch.bool: "i8"}
_NUMBERS = {int, float, type(None)}
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_PART = 1 << 15  # Elements. Fewer are not worth waking a thread for.
_MOST_PARTS = 64
# A call's first words: three counters that its threads share, then what they need to know.
_PARTS_BEGUN, _PARTS_FINISHED, _THREADS_BEGUN, _PARTS, _SCRATCH, _SCRATCH_EACH, _ARGUMENTS = range(
    7
)


def parts_for(elements: int, rows: int) -> int:
    """It does not depend on the threads, so neither does the order of any sum."""
    return 1 if elements < _PART else min(elements // _PART, rows, _MOST_PARTS)


class Part:
    """A kernel's first argument: which share of the work this is."""

    def __init__(self, number: Value, count: Value, finished: Array) -> None:
        self.number, self.count, self._finished = number, count, finished

    def of(self, rows: Value) -> tuple[Value, Value]:
        return rows * self.number // self.count, rows * (self.number + 1) // self.count

    def finishes_last(self) -> Value:
        """True in one part, which then sees all that the others wrote before they asked."""
        return (_count_up(self._finished) + 1).equals(self.count)


class _Scratch(threading.local):
    """Memory that a calling thread lends to the threads that run its kernels."""

    _size = _address = 0

    def address(self, size: int) -> int:
        if size > self._size:
            self._memory, self._size = np.empty(size + ALIGNMENT, np.uint8), size
            self._address = -(-self._memory.ctypes.data // ALIGNMENT) * ALIGNMENT
        return self._address


_scratch = _Scratch()


class Kernel:
    """Call it with the number of parts, then the function's other arguments.

    A contiguous tensor arrives as an Array, a number as a Value, and None as None. Keyword
    arguments arrive as they are, and each combination is compiled once.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._compiled = function, dict[tuple, tuple]()

    def __call__(self, parts: int, *arguments: Any, **fixed: Any) -> None:
        kinds: list[Any] = []
        words: list[float] = []
        for argument in arguments:
            if (kind := type(argument)) in _NUMBERS:  # Far quicker than asking for a Tensor.
                kinds.append(kind)
                words.append(argument or 0)
            else:
                assert argument.is_contiguous()
                kinds.append(argument.dtype)
                words.append(argument.data_ptr())
        key = (*kinds, *fixed.items())
        if (compiled := self._compiled.get(key)) is None:
            layout = "q" * _ARGUMENTS + "".join("d" if kind is float else "q" for kind in kinds)
            assembly, scratch_each = _assembly(self._function, kinds, fixed)
            entry, owner = _compile(assembly)
            compiled = entry, struct.Struct(layout).pack, scratch_each, owner
            compiled = self._compiled.setdefault(key, compiled)
        entry, pack, scratch_each, _ = compiled
        threads = torch.get_num_threads() if parts > 1 else 1
        scratch = _scratch.address(threads * scratch_each) if scratch_each else 0
        packed = pack(0, 0, 0, parts, scratch, scratch_each, *words)  # New bytes for each call.
        if threads > 1 and (in_parallel := _openmp()):
            in_parallel(entry, packed, threads, 0)
        else:
            entry(packed)


def _assembly(
    function: Callable[..., None], kinds: list[Any], fixed: dict[str, Any]
) -> tuple[str, int]:
    """Write a function that takes parts until none is left. Also returns its scratch bytes."""
    listing = Listing()
    token = LISTING.set(listing)
    try:
        words = Array(Value("%words", "ptr"), "i64")
        count = words[_PARTS]
        arguments = [_argument(words[_ARGUMENTS + n], kind) for n, kind in enumerate(kinds)]
        scratch = words[_SCRATCH] + _count_up(words + _THREADS_BEGUN) * words[_SCRATCH_EACH]
        write(f"{SCRATCH} = inttoptr {scratch} to ptr")
        write("br label %next\nnext:")
        number = _count_up(words + _PARTS_BEGUN)
        with when(number < count):
            function(Part(number, count, words + _PARTS_FINISHED), *arguments, **fixed)
            write("br label %next\nnever:")
    finally:
        LISTING.reset(token)
    start = [*sorted(listing.declarations), "define void @kernel(ptr %words) {"]
    lines = [*start, *listing.stack, *listing.lines, "ret void", "}"]
    return "\n".join(lines), listing.scratch_bytes


def _argument(word: Value, kind: Any) -> Array | Value | None:
    if isinstance(kind, torch.dtype):
        return Array(word.to("ptr", "inttoptr"), _ELEMENTS[kind])
    if kind is float:
        return word.to("double", "bitcast").to("float", "fptrunc")
    return None if kind is type(None) else word


def _count_up(counter: Array) -> Value:
    return emit(f"atomicrmw add {counter.pointer}, i64 1 acq_rel", "i64")


def _compile(assembly: str) -> tuple[Callable[[bytes], None], object]:
    """The function, and what owns its code."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = llvm.parse_assembly(assembly, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled, so a few passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return _Entry(engine.get_function_address("kernel")), engine


@cache
def _openmp() -> Any:
    """torch's threads spin between its operators, so a pool of our own would fight them."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start:
        start.argtypes = _Entry, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        start.restype = None
    return start
