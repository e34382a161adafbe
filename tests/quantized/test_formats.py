"""The two formats beside bitsandbytes, and what they take."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain import operators as ops
from pipetrain.operators.quantized import dense, dequantize
from pipetrain.runtime import quantized
from pipetrain.runtime.quantized import QuantizedMatrix

KINDS = ["int8", "nf4"]


def quantize(kind, weight, piece=1 << 20):
    matrix = QuantizedMatrix(kind, *weight.shape)
    for start in range(0, weight.numel(), piece):
        matrix.write(start, weight.flatten()[start : start + piece])
    return matrix


def random_matrix(*shape):
    """Its rows differ in size, and one is zero."""
    generator = torch.Generator().manual_seed(sum(shape))
    weight = torch.randn(shape, generator=generator)
    return (
        weight
        * torch.rand(shape[0], 1, generator=generator)
        * (torch.arange(shape[0]) != 1)[:, None]
    )


@pytest.fixture(scope="module")
def library():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("bitsandbytes").functional


@pytest.mark.parametrize("shape", [(300, 256), (37, 19), (43, 36)])
def test_nf4_has_the_codes_and_values_of_bitsandbytes(shape, library, monkeypatch):
    weight = random_matrix(*shape)
    codes, state = library.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    ours = quantize("nf4", weight)
    assert ours.codes.equal(codes.flatten()) and ours.scales.equal(state.absmax)
    with torch.compiler.set_stance("force_eager"):
        expected = library.dequantize_4bit(codes, state)
    assert dense(ours, torch.float32).equal(expected)
    assert dequantize.reference(ours.rows(), torch.float32).equal(expected)


def test_int8_has_the_codes_of_bitsandbytes(library):
    weight = random_matrix(37, 19).half()[2:]
    codes, largest, _ = library.int8_vectorwise_quant(weight.float().half())
    ours = quantize("int8", weight)
    torch.testing.assert_close(ours.scales, largest / 127)
    # The library scales in 16 bits, and so may round a near tie the other way.
    assert (ours.codes.int() - codes.flatten()).abs().max() <= 1
    assert ((dense(ours, torch.float32) - weight).abs() <= 0.5001 * ours.scales[:, None]).all()


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.integers(1, 200), st.integers(1, 130), st.integers(40, 999))
def test_pieces_panels_and_looked_up_rows_all_give_the_whole(kind, rows, columns, piece):
    weight = random_matrix(rows, columns)
    whole, matrix = dense(quantize(kind, weight), torch.float32), quantize(kind, weight, piece)
    assert (whole - weight).abs().max() <= 0.16 * weight.abs().max()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized, "_PANEL_SIZE", {"cpu": 1})
        step = matrix.panel_rows
    panels = [matrix.rows(start, start + step) for start in range(0, rows, step)]
    assert torch.cat([dequantize(panel, torch.float32) for panel in panels]).equal(whole)
    tokens = torch.tensor([rows - 1, 0, rows // 2, 0])
    assert ops.embedding(tokens, matrix, None).equal(whole[tokens])


@given(st.integers(11, 5000), st.integers(11, 5000))
def test_nf4_takes_at_most_0_6_bytes_a_weight(rows, columns):
    with torch.device("meta"):
        matrix = QuantizedMatrix("nf4", rows, columns)
    assert sum(part.nbytes for part in matrix.parameters()) <= 0.6 * rows * columns
