"""Frozen matrices that are held in 8 or 4 bits, and quantised as their pieces are loaded.

`int8` has a scale for each row. `nf4` is QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), laid
out as bitsandbytes does: each 64 numbers of the flattened matrix share a scale, and a byte holds
two codes, the earlier in its high half.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NF4_BLOCK = 64
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""What each code stands for, as a share of its block's largest magnitude."""

INPUT_GROUP, INPUT_STEPS, MIN_INPUT_SCALE = 128, 254, 1e-30
"""An integer product rounds its input too. Each group of so many numbers of a row has a scale, and
so many steps lie between its ends. One scale for a row would lose too much beside an outlier."""

_PANEL_SIZE = {"cpu": 1 << 21, "cuda": 1 << 27}  # Numbers that are dequantised at once.
_CELLS = 32  # No cell then holds two of the borders between codes.
_TINY = torch.finfo(torch.float32).tiny


class QuantizedRows(NamedTuple):
    """The codes and the scales of some rows. Both are flat."""

    kind: str
    codes: Tensor
    scales: Tensor
    shape: tuple[int, int]


class QuantizedMatrix(nn.Module):
    """Takes the place of a layer's frozen weight, and operators take it where they take one.

    It starts as zeros. Its codes and scales are parameters, so that they are tied as a weight is.
    """

    requires_grad, is_leaf = False, True

    def __init__(self, kind: str, rows: int, columns: int) -> None:
        super().__init__()
        self.kind, self.shape, size = kind, (rows, columns), rows * columns
        self.block = NF4_BLOCK if kind == "nf4" else columns
        """So many numbers share a scale."""
        self._per_byte, dtype = (2, torch.uint8) if kind == "nf4" else (1, torch.int8)
        codes = torch.zeros(math.ceil(size / self._per_byte), dtype=dtype)
        scales = torch.zeros(math.ceil(size / self.block), dtype=torch.float32)
        self.codes, self.scales = nn.Parameter(codes, False), nn.Parameter(scales, False)
        self._unfinished_block: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_integer_products(self) -> bool:
        """Whether decoding rounds its inputs too, and multiplies the codes themselves."""
        return self.kind == "int8" and self.codes.is_cpu

    @property
    def panel_rows(self) -> int:
        """The rows to dequantise at once. Each such panel begins with a block."""
        most = _PANEL_SIZE["cpu" if self.codes.is_cpu else "cuda"] // self.shape[1]
        return min(len(self), max(1, most // NF4_BLOCK) * NF4_BLOCK)

    def rows(self, start: int = 0, stop: int | None = None) -> QuantizedRows:
        """Return a range of rows without copying. The first must begin with a block."""
        rows, columns = self.shape
        stop = rows if stop is None else min(stop, rows)
        if stop - start == rows:
            return QuantizedRows(self.kind, self.codes, self.scales, self.shape)
        codes, scales = self._span(start * columns, stop * columns)
        return QuantizedRows(self.kind, codes, scales, (stop - start, columns))

    @torch.no_grad()
    def write(self, start: int, piece: Tensor) -> None:
        """Quantise the numbers from element `start` on. Pieces must come in order."""
        values = piece.to(self.codes.device).float()
        if start and self._unfinished_block is not None:
            start -= len(self._unfinished_block)
            values = torch.cat([self._unfinished_block, values])
        is_last = start + len(values) == self.numel()
        count = len(values) if is_last else len(values) // self.block * self.block
        self._unfinished_block = values[count:].clone() if count < len(values) else None
        blocks = F.pad(values[:count], (0, -count % self.block)).view(-1, self.block)
        quantize = _quantize_nf4 if self.kind == "nf4" else _quantize_int8
        new_codes, new_scales = quantize(blocks)
        codes, scales = self._span(start, start + count)
        codes.copy_(new_codes[: len(codes)])
        scales.copy_(new_scales)

    def _span(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of a range of elements."""
        assert start % self.block == 0
        codes = self.codes[start // self._per_byte : math.ceil(stop / self._per_byte)]
        return codes, self.scales[start // self.block : math.ceil(stop / self.block)]


Weight = Tensor | QuantizedMatrix


def quantized_in(modules: Iterable[nn.Module]) -> list[QuantizedMatrix]:
    """Return the quantised matrices of these modules, and a tied one once."""
    parts = (part for module in modules for part in module.modules())
    return list({id(p.codes): p for p in parts if isinstance(p, QuantizedMatrix)}.values())


def count_weights(modules: Iterable[nn.Module]) -> int:
    """Return the number of weights in these modules, however they are held."""
    joined = nn.ModuleList(modules)
    packed = sum(m.numel() - m.codes.numel() - m.scales.numel() for m in quantized_in(joined))
    return packed + sum(weight.numel() for weight in joined.parameters())


@cache
def nf4_levels(device: torch.device) -> Tensor:
    return torch.tensor(NF4_LEVELS, dtype=torch.float32, device=device)


# Each step of the two quantisers is rounded as IEEE 754 says, so all devices find the same codes.


def _quantize_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed codes of the nearest levels, and each block's scale."""
    scales = blocks.abs().amax(1)
    shares = (blocks * scales.clamp(min=_TINY).reciprocal()[:, None]).view(-1)
    lowest_codes, borders = _nf4_cells(blocks.device)
    cells = (shares + 1).mul_(_CELLS / 2).int().clamp_(0, _CELLS)
    codes = lowest_codes.index_select(0, cells).add_(shares > borders.index_select(0, cells))
    return torch.add(codes[1::2], codes[::2], alpha=16), scales


@cache
def _nf4_cells(device: torch.device) -> tuple[Tensor, Tensor]:
    """Cut -1 to 1 into equal cells. Return each one's lowest code, and where the next code begins.

    Looking a number up there is several times as fast as searching the levels.
    """
    levels = nf4_levels(torch.device("cpu"))
    borders = F.pad((levels[:-1] + levels[1:]) * 0.5, (0, 1), value=math.inf)
    codes = torch.bucketize(torch.linspace(-1, 1, _CELLS + 1).to(borders), borders)
    # Unlike work on a GPU, a copy has finished before another lane's stream can use the result.
    return codes.to(device, torch.uint8), borders[codes].to(device)


def _quantize_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes from -127 to 127, and what a step of each row is worth."""
    scales = rows.abs().amax(1) * (1 / 127)
    codes = (rows / scales.clamp(min=_TINY)[:, None]).round_()
    return codes.to(torch.int8).view(-1), scales
