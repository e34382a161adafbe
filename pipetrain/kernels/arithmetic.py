"""How `decoding_linear.py` multiplies: in floats, or in integers with one of several instructions.

Both factors are held as words of 32 bits. A word has one float, two int16 or four bytes that are
neighbours in a row. All the integer forms are exact, so they find the same sums.
"""

from functools import cache

import torch

from pipetrain.kernels.arrays import Array, VectorIndex, vector_loop
from pipetrain.kernels.compiler import host_features
from pipetrain.kernels.functions import concatenate, fma, maximum, reduce_vector, round_to_int32
from pipetrain.kernels.language import (
    VECTOR_WIDTH,
    Value,
    Variable,
    constant,
    exact_intrinsic,
    loop,
    shuffle,
    where,
)
from pipetrain.runtime.quantized import INPUT_STEPS, MIN_INPUT_SCALE

_SIGN_BIT = -(2**31)
_X86_PAIR_PRODUCTS = {512: "x86.avx512.pmaddw.d.512", 256: "x86.avx2.pmadd.wd"}


class Floats:
    """Multiplies in float32. Its methods say what every kind of arithmetic does."""

    dtype, per_word = "float", 1
    height, unroll = 6, 4
    """The rows of a tile that fills the registers, and the words that its loop takes at once."""

    def input_words(self, words: Array, header: Array, x: Array, count: Value) -> None:
        """Turn a group of a row of x into words. `header` has room for two floats about it."""
        for index in vector_loop(count):
            words[VectorIndex(index.start)] = x[index]

    def weight_words(self, weights: Value) -> Value:
        """Turn neighbours in a row of the weight into words."""
        return weights

    def note_weights(self, note: Array, words: Array, stride: int, count: Value) -> None:
        """Store in `note` the one vector that `start` needs about a group's vectors of weights."""

    def start(self, header: Array, note: Array) -> Value:
        """Return what a group's sums begin with."""
        return constant(0, self.dtype).broadcast(VECTOR_WIDTH)

    def multiply_add(self, sums: Value, x: Value, weights: Value) -> Value:
        """Add the dot product of each pair of words."""
        return fma(x, weights, sums)

    def add_group(self, totals: Value, sums: Value, header: Array) -> Value:
        """Add a group's sums to those of the groups before it, which are floats."""
        return totals + sums


class Int16Pairs(Floats):
    """Widens the bytes, since x86's older product of bytes saturates. Any processor can do this."""

    dtype, per_word = "i32", 2
    height, unroll = 5, 2  # The products need registers too.

    def __init__(self, bits: int) -> None:
        """`bits` is the width of the registers to use."""
        self._bits = bits

    def input_words(self, words: Array, header: Array, x: Array, count: Value) -> None:
        # Positive floats compare as their bits do, and a NaN's bits are above all others.
        ends = [Variable(constant(0, "i32"), VECTOR_WIDTH) for _ in range(2)]
        for index in vector_loop(count):
            bits = x[index].cast("i32", "bitcast")
            for end, signed in zip(ends, (bits, bits ^ _SIGN_BIT), strict=True):
                end.value = maximum(signed, end.value)
        above, below = (reduce_vector(end.value, maximum).cast("float", "bitcast") for end in ends)
        scale = (above + below) * (1 / INPUT_STEPS)
        header[0] = scale = where(scale < MIN_INPUT_SCALE, MIN_INPUT_SCALE, scale)
        inverse, width = 1 / scale, VECTOR_WIDTH // self.per_word
        offset = self._offset(header, round_to_int32(below * inverse))
        for index in vector_loop(count):
            codes = round_to_int32(x[index] * inverse) + offset
            narrow = codes.cast(f"i{32 // self.per_word}", "trunc")
            words[VectorIndex(index.start // self.per_word, width=width)] = narrow.view("i32")

    def _offset(self, header: Array, steps_below_zero: Value) -> Value:
        """Return what is added to each of a group's codes."""
        return constant(0, "i32")

    def weight_words(self, weights: Value) -> Value:
        return weights.cast("i16", "sext").view("i32")

    def multiply_add(self, sums: Value, x: Value, weights: Value) -> Value:
        return sums + self._dot_pairs(x, weights)

    def add_group(self, totals: Value, sums: Value, header: Array) -> Value:
        return fma(sums.cast("float", "sitofp"), header[0], totals)

    def _dot_pairs(self, left: Value, right: Value) -> Value:
        """Return the dot product of each two words of int16."""
        left, right = left.view("i16"), right.view("i16")
        if instruction := _X86_PAIR_PRODUCTS.get(self._bits):
            return _by_register(instruction, self._bits, left, right)
        products = left.cast("i32", "sext") * right.cast("i32", "sext")
        even, odd = (shuffle(products, products, range(n, products.width, 2)) for n in (0, 1))
        return even + odd


class UnsignedBytes(Int16Pairs):
    """x86's VNNI, which multiplies unsigned by signed bytes.

    An offset makes the input's codes fit, and each sum begins with minus what that adds.
    """

    per_word, lowest_byte = 4, 0
    height, unroll = Floats.height, Floats.unroll

    def _offset(self, header: Array, steps_below_zero: Value) -> Value:
        offset = steps_below_zero + self.lowest_byte
        Array(header.pointer, "i32")[1] = (0 - offset) & 0xFFFF
        return offset

    def weight_words(self, weights: Value) -> Value:
        return weights.view("i32")

    def note_weights(self, note: Array, words: Array, stride: int, count: Value) -> None:
        ones = constant(0x01010101, "i32").broadcast(VECTOR_WIDTH)
        sums = Variable(constant(0, "i32"), VECTOR_WIDTH)  # A group's sum fits in 16 bits.
        for word in loop(0, count):
            sums.value = self.multiply_add(sums.value, ones, words[VectorIndex(word * stride)])
        note[VectorIndex(0)] = sums.value

    def start(self, header: Array, note: Array) -> Value:
        minus_offset = Array(header.pointer, "i32")[1].broadcast(VECTOR_WIDTH)
        return self._dot_pairs(minus_offset, note[VectorIndex(0)])

    def multiply_add(self, sums: Value, x: Value, weights: Value) -> Value:
        return _by_register(f"x86.avx512.vpdpbusd.{self._bits}", self._bits, sums, x, weights)


class SignedBytes(UnsignedBytes):
    """ARM's SDOT, whose bytes are all signed."""

    lowest_byte = -128

    def multiply_add(self, sums: Value, x: Value, weights: Value) -> Value:
        factors = x.view("i8"), weights.view("i8")
        return _by_register("aarch64.neon.sdot.v4i32.v16i8", self._bits, sums, *factors)


FLOATS = Floats()


def has_wide_registers() -> bool:
    """Return whether to use AVX-512. ATEN_CPU_CAPABILITY=avx2 rules it out, as it does in torch."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def integer_arithmetics() -> list[Int16Pairs]:
    """Return the ways in which this processor can multiply integers, with the fastest first."""
    features, is_wide = {name for name, has in host_features().items() if has}, has_wide_registers()
    has_wide_vnni = is_wide and "avx512vnni" in features
    candidates = [
        (has_wide_vnni, UnsignedBytes(512)),
        (has_wide_vnni or "avxvnni" in features, UnsignedBytes(256)),
        ("dotprod" in features, SignedBytes(128)),
        (is_wide, Int16Pairs(512)),
        ("avx2" in features, Int16Pairs(256)),
        (True, Int16Pairs(128)),
    ]
    return [arithmetic for is_possible, arithmetic in candidates if is_possible]


def _by_register(instruction: str, bits: int, *operands: Value) -> Value:
    """Apply an instruction that gives int32 to vectors, in parts of so many bits."""
    if bits == operands[0].width * int(operands[0].dtype[1:]):
        return exact_intrinsic(instruction, "i32", bits // 32, *operands)
    low = [shuffle(v, v, range(v.width // 2)) for v in operands]
    high = [shuffle(v, v, range(v.width // 2, v.width)) for v in operands]
    return concatenate(*(_by_register(instruction, bits, *half) for half in (low, high)))
