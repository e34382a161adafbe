"""Dequantising a frozen matrix, or the rows of a table that some tokens need."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.dispatch import Operator
from pipetrain.runtime.quantized import (
    NF4_BLOCK,
    QuantizedMatrix,
    QuantizedRows,
    Weight,
    nf4_levels,
)
from pipetrain.system.extras import import_extra

_BLOCKS_AT_ONCE = 1 << 18  # The reference needs 6 bytes for each number that it is working on.


@Operator
def dequantize(rows: QuantizedRows, dtype: torch.dtype, transient: bool = False) -> Tensor:
    """Return the numbers that the codes stand for. They are computed in fp32, and then rounded.

    A `transient` result may be overwritten by this thread's next one.
    """
    if rows.kind == "int8":
        return (rows.codes.view(rows.shape) * rows.scales[:, None]).to(dtype)
    codes, size = rows.codes, rows.shape[0] * rows.shape[1]
    if size % NF4_BLOCK:
        codes = F.pad(codes, (0, -len(codes) % (NF4_BLOCK // 2)))
    output = codes.new_empty(len(rows.scales), NF4_BLOCK, dtype=dtype)
    by_block = output, codes.view(-1, NF4_BLOCK // 2), rows.scales[:, None]
    for part, part_codes, scales in zip(*(t.split(_BLOCKS_AT_ONCE) for t in by_block), strict=True):
        levels = F.embedding(part_codes.int(), _levels_of_bytes(codes.device))
        torch.mul(levels.flatten(1), scales, out=part)
    return output.view(-1)[:size].view(rows.shape)


@cache
def _levels_of_bytes(device: torch.device) -> Tensor:
    """Return the two levels that each byte stands for, [256, 2]."""
    levels = nf4_levels(torch.device("cpu"))
    return torch.stack([levels.repeat_interleave(16), levels.repeat(16)], 1).to(device)


def dequantize_int8_in_one_launch(
    rows: QuantizedRows, dtype: torch.dtype, transient: bool = False
) -> Tensor:
    """Have a GPU's product convert both what it reads and what it writes."""
    output = rows.codes.new_empty(rows.shape, dtype=dtype)
    return torch.mul(rows.codes.view(rows.shape), rows.scales[:, None], out=output)


def dequantize_with_bitsandbytes(
    rows: QuantizedRows, dtype: torch.dtype, transient: bool = False
) -> Tensor:
    run = torch.ops.bitsandbytes.dequantize_4bit.default
    return run(rows.codes, rows.scales, NF4_BLOCK, "nf4", rows.shape, dtype)


@cache
def bitsandbytes_fault(device: torch.device) -> str | None:
    """Say why the library's kernel cannot dequantise on this GPU, or return None if it can."""
    codes = torch.arange(256, device=device).to(torch.uint8)
    rows = QuantizedRows("nf4", codes, torch.arange(1.0, 9.0, device=device), (7, 73))
    try:
        import_extra("bitsandbytes", "quantize")
        values = dequantize_with_bitsandbytes(rows, torch.float32)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It may be missing, or lack a build for this version of CUDA.
        return str(error).strip().partition("\n")[0] or type(error).__name__
    if not torch.allclose(values, dequantize.reference(rows, torch.float32)):
        return "the kernel of bitsandbytes gives wrong numbers"
    return None


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return a quantised matrix in `dtype`, and any other as it is."""
    return dequantize(weight.rows(), dtype) if isinstance(weight, QuantizedMatrix) else weight


def dequantize_rows(table: QuantizedMatrix, indices: Tensor) -> Tensor:
    """Return the table's rows for a vector of indices, in full precision."""
    (rows, columns), dtype = table.shape, torch.get_default_dtype()
    if columns % table.block == 0:
        codes, scales = (
            part.view(rows, -1).index_select(0, indices).view(-1)
            for part in (table.codes, table.scales)
        )
        picked = QuantizedRows(table.kind, codes, scales, (len(indices), columns))
        return dequantize(picked, dtype)
    # These rows begin within a block, and perhaps within a byte.
    places = indices[:, None] * columns + torch.arange(columns, device=indices.device)
    pairs = table.codes[places // 2].int()
    levels = _levels_of_bytes(indices.device)[pairs, places % 2]
    return (levels * table.scales[places // NF4_BLOCK]).to(dtype)
