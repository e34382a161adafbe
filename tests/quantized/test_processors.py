"""The products of decoding on other processors than this one, and at the end of their memory."""

import ctypes
import mmap
from itertools import product

import pytest
import torch
from llvmlite import binding as llvm

from pipetrain.kernels import compiler
from pipetrain.kernels import decoding_linear as kernel
from pipetrain.kernels.arithmetic import Int16Pairs, SignedBytes, UnsignedBytes, integer_arithmetics
from pipetrain.kernels.language import shuffle
from tests.quantized.test_formats import quantize
from tests.quantized.test_integer_products import use

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _planned_anew(monkeypatch):
    monkeypatch.setattr(kernel, "_plan", kernel._plan.__wrapped__)


@pytest.mark.parametrize(
    ("architecture", "processor", "arithmetic", "instruction"),
    [
        ("aarch64", "neoverse-n1", SignedBytes(128), "sdot"),
        ("aarch64", "cortex-a72", Int16Pairs(128), "smull"),
        ("x86_64", "cascadelake", UnsignedBytes(512), "vpdpbusd"),
        ("x86_64", "alderlake", UnsignedBytes(256), "vpdpbusd"),
        ("x86_64", "skylake-avx512", Int16Pairs(512), "vpmaddwd"),
        ("x86_64", "znver2", Int16Pairs(256), "vpmaddwd"),
    ],
)
def test_each_processor_gets_its_instruction(architecture, processor, arithmetic, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    floats = torch.float32
    types = [*[floats] * 4, float, torch.int8, floats, floats, float, floats, *[int] * 5]
    constants = {"layout": kernel.Layout(arithmetic, arithmetic.height, 1), "is_ragged": True}
    module = llvm.parse_assembly(compiler._trace(kernel._linear._function, types, constants))
    machine = llvm.Target.from_triple(f"{architecture}-linux-gnu").create_target_machine(processor)
    assert instruction in machine.emit_assembly(module)


class EmulatedSignedBytes(SignedBytes):
    def multiply_add(self, sums, x, weights):
        left, right = (words.view("i8").cast("i32", "sext") for words in (x, weights))
        products = left * right
        return sum((shuffle(products, products, range(n, 64, 4)) for n in range(4)), sums)


def test_signed_bytes_give_the_bits_of_this_processor(monkeypatch):
    torch.manual_seed(0)
    x, matrix, results = torch.randn(9, 301), quantize("int8", torch.randn(70, 301)), []
    x[0], x[1], x[2] = x[0].abs(), -x[1].abs(), 0
    for arithmetic in integer_arithmetics()[0], EmulatedSignedBytes(128):
        use(monkeypatch, arithmetic, vectors=1)
        results.append(kernel.linear(x, matrix, None))
    assert results[0].equal(results[1])


def before_a_guard(tensor):
    """Return a copy that ends at a page which may not be read or written."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_odd_sizes_touch_nothing_past_their_tensors_or_the_scratch(is_quantized, monkeypatch):
    def multiply(move):
        held = quantize("int8", weight) if is_quantized else move(weight)
        if is_quantized:
            held.codes.data, held.scales.data = move(held.codes.data), move(held.scales.data)
        norm = move(gain), move(shift), 1e-3
        return kernel.linear(move(x), held, move(bias), x.dtype, True, move(residual), norm)

    def guarded_scratch(size):
        scratch.append(before_a_guard(torch.full([size], 255, dtype=torch.uint8)))
        return scratch[-1].data_ptr()

    torch.manual_seed(0)
    for rows, depth, outputs in product([1, 7], [1, 31, 129, 160], [1, 17, 65]):
        shapes = (rows, depth), (outputs, depth), depth, depth, outputs, (rows, outputs)
        x, weight, gain, shift, bias, residual = map(torch.randn, shapes)
        expected, scratch = multiply(torch.clone), []
        with monkeypatch.context() as patch:
            patch.setattr(compiler._scratch_memory, "reserve", guarded_scratch)
            output = before_a_guard(torch.zeros_like(expected))
            patch.setattr(torch, "empty", lambda *_, output=output, **__: output)
            assert multiply(before_a_guard).equal(expected)
