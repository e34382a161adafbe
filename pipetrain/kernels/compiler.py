"""Compiling a kernel with LLVM, and running it on torch's own threads."""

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
    CURRENT_BODY,
    FunctionBody,
    Value,
    emit,
    when,
    write,
)

_DTYPES = {torch.float32: "float", torch.bfloat16: BFLOAT16, torch.int64: "i64", torch.bool: "i8"}
_DTYPES |= {torch.int8: "i8", torch.uint8: "i8"}
_SCALAR_TYPES = {int, float, bool, type(None)}
_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_GRAIN_SIZE = 1 << 15  # Elements. Fewer are not worth waking a thread for.
_MAX_TASKS = 64
# A call is passed as 64-bit words: three counters that its threads share, then what they read.
_TASKS_BEGUN, _TASKS_FINISHED, _THREADS_BEGUN = range(3)
_TASK_COUNT, _SCRATCH, _SCRATCH_BYTES, _ARGUMENTS = range(3, 7)


def task_count(elements: int, rows: int) -> int:
    """Choose how many tasks share the rows. No sum's order then depends on the thread count."""
    return 1 if elements < _GRAIN_SIZE else min(elements // _GRAIN_SIZE, rows, _MAX_TASKS)


class KernelTask:
    """A kernel's first argument: one of `count` shares of the work, which any thread may take."""

    def __init__(self, number: Value, count: Value, scratch: Array, finished: Array) -> None:
        self.number, self.count, self._finished = number, count, finished
        self.scratch = scratch
        """The running thread's own uninitialised floats, as many as the call has asked for."""

    def range_of(self, rows: Value) -> tuple[Value, Value]:
        """Return the start and the stop of this task's share of `rows`."""
        return rows * self.number // self.count, rows * (self.number + 1) // self.count

    def finishes_last(self) -> Value:
        """Be true in the last task to ask, which then sees all that the others wrote before."""
        return (_atomic_increment(self._finished) + 1).equals(self.count)


class _ScratchMemory(threading.local):
    """Memory that a calling thread lends to the threads that run its kernels."""

    _size = _address = 0

    def reserve(self, size: int) -> int:
        """Return the aligned address of at least `size` bytes."""
        if size > self._size:
            self._memory, self._size = np.empty(size + ALIGNMENT, np.uint8), size
            self._address = -(-self._memory.ctypes.data // ALIGNMENT) * ALIGNMENT
        return self._address


_scratch_memory = _ScratchMemory()


class Kernel:
    """A decorator that compiles a function of the kernel language when it is first called.

    Call the result with the number of tasks, then the function's other arguments. A tensor arrives
    as an Array, a number as a Value, and None as None. Keyword arguments are compile-time
    constants, but for `scratch`, the number of floats that each thread needs.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._compiled = function, dict[tuple, tuple]()
        self._compiling = threading.Lock()

    def __call__(self, tasks: int, *arguments: Any, scratch: int = 0, **constants: Any) -> None:
        types: list[Any] = []
        words: list[float] = []
        for argument in arguments:
            if (kind := type(argument)) in _SCALAR_TYPES:  # Far quicker than asking for a Tensor.
                types.append(kind)
                words.append(argument or 0)
            else:
                assert argument.is_contiguous()
                types.append(argument.dtype)
                words.append(argument.data_ptr())
        key = (*types, *constants.items())
        entry, pack, _ = self._compiled.get(key) or self._compile_once(key, types, constants)
        threads = torch.get_num_threads() if tasks > 1 else 1
        scratch_bytes = -(-4 * scratch // ALIGNMENT) * ALIGNMENT
        address = _scratch_memory.reserve(threads * scratch_bytes) if scratch else 0
        call = pack(0, 0, 0, tasks, address, scratch_bytes, *words)  # New bytes for each call.
        if threads > 1 and (run_in_parallel := _openmp_parallel()):
            run_in_parallel(entry, call, threads, 0)
        else:
            entry(call)

    def _compile_once(self, key: tuple, types: list[Any], constants: dict[str, Any]) -> tuple:
        """Return the entry point, the function that packs a call, and the owner of the code."""
        with self._compiling:  # Several threads reach a new kernel at the same time.
            if key not in self._compiled:
                layout = "q" * _ARGUMENTS + "".join("d" if t is float else "q" for t in types)
                entry, engine = _compile(_trace(self._function, types, constants))
                self._compiled[key] = entry, struct.Struct(layout).pack, engine
        return self._compiled[key]


def _trace(function: Callable[..., None], types: list[Any], constants: dict[str, Any]) -> str:
    """Return the IR of an entry point that runs `function` for one task after another."""
    body = FunctionBody()
    token = CURRENT_BODY.set(body)
    try:
        words = Array(Value("%words", "ptr"), "i64")
        count = words[_TASK_COUNT]
        arguments = [_unpack(words[_ARGUMENTS + n], kind) for n, kind in enumerate(types)]
        thread = _atomic_increment(words + _THREADS_BEGUN)
        scratch = Array((words[_SCRATCH] + thread * words[_SCRATCH_BYTES]).cast("ptr", "inttoptr"))
        write("br label %next\nnext:")
        number = _atomic_increment(words + _TASKS_BEGUN)
        with when(number < count):
            task = KernelTask(number, count, scratch, words + _TASKS_FINISHED)
            function(task, *arguments, **constants)
            write("br label %next\nnever:")
    finally:
        CURRENT_BODY.reset(token)
    head = [*sorted(body.declarations), "define void @kernel(ptr %words) {"]
    return "\n".join([*head, *body.allocas, *body.lines, "ret void", "}"])


def _unpack(word: Value, kind: Any) -> Array | Value | None:
    """Turn a 64-bit word of the call into the argument that it stands for."""
    if isinstance(kind, torch.dtype):
        return Array(word.cast("ptr", "inttoptr"), _DTYPES[kind])
    if kind is float:
        return word.cast("double", "bitcast").cast("float", "fptrunc")
    return None if kind is type(None) else word


def _atomic_increment(counter: Array) -> Value:
    """Add one to a counter that threads share, and return what it was before."""
    return emit(f"atomicrmw add {counter.pointer}, i64 1 acq_rel", "i64")


@cache
def host_features() -> dict[str, bool]:
    """Return whether this processor has each extension that LLVM or torch has asked it about."""
    from llvmlite import binding as llvm

    features = llvm.get_host_cpu_features()
    if torch.cpu.get_capabilities().get("dot"):  # On ARM, LLVM goes by the processor's name.
        features["dotprod"] = True
    return features


def _compile(ir: str) -> tuple[Callable[[bytes], None], object]:
    """Return the compiled entry point, and the object that keeps its code alive."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ",".join(("+" if has else "-") + name for name, has in host_features().items())
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), features, opt=2, jit=True
    )
    module = llvm.parse_assembly(ir, llvm.create_context())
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
    return _EntryPoint(engine.get_function_address("kernel")), engine


@cache
def _openmp_parallel() -> Any:
    """Return OpenMP's function that runs code on torch's threads, if this torch has one.

    torch's threads spin between its operators, so a pool of our own would compete with them.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = _EntryPoint, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
