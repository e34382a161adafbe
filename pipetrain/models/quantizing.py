"""--quantize: putting quantised matrices in the place of a block's frozen ones."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from pipetrain.models.layers.linear import Linear
from pipetrain.operators.checking import check_forms
from pipetrain.operators.quantized import bitsandbytes_fault
from pipetrain.planning.blocks import Block
from pipetrain.runtime.building import allocate_parameters
from pipetrain.runtime.quantized import QuantizedMatrix


def matrix_paths(module: nn.Module) -> frozenset[str]:
    """Return the paths of a block's projections, and of its table of tokens if it has one."""
    owners = [path for path, layer in module.named_modules() if isinstance(layer, Linear)]
    table = ["weight"] if hasattr(module, "new_rows") else []
    return frozenset([*table, *(f"{path}.weight" for path in owners)])


def quantize_blocks(
    blocks: Sequence[Block], paths: Mapping[str, Collection[str]], kind: str
) -> list[Block]:
    """Return the blocks with the matrices at each one's `paths` quantised, to be loaded.

    The table that gives the logits is always in int8. No later layer makes up for its errors, which
    in nf4 would cost a small model over half as much as those of all its layers.
    """
    result, output_tie = [], blocks[-1].shares.get("weight")
    for block in blocks:
        kinds = dict.fromkeys(paths[block.name], kind)
        is_output = block is blocks[-1] or (output_tie and block.shares.get("weight") == output_tie)
        if is_output and "weight" in kinds:
            kinds["weight"] = "int8"
        shares = {path: tie for path, tie in block.shares.items() if path not in kinds}
        for path, tie in block.shares.items():
            if path in kinds:
                shares |= {f"{path}.{part}": f"{tie} {part}" for part in ("codes", "scales")}
        result.append(block._replace(module=partial(_build_quantized, block, kinds), shares=shares))
    return result


def check_forms_and_nf4(device: str, dtype: torch.dtype | None) -> Sequence[str]:
    """Do what `check_forms` does, and add a line if a GPU lacks the fast way to dequantise nf4."""
    lines = list(check_forms(device, dtype))
    if device.startswith("cuda") and (fault := bitsandbytes_fault(torch.device(device))):
        lines.append(f"nf4 is dequantised in several passes on {device}. For one pass, {fault}")
    return lines


def _build_quantized(block: Block, kinds: Mapping[str, str]) -> nn.Module:
    """Build the block's module as an outline first, so that no matrix ever exists in fp32."""
    with torch.device("meta"):
        module = block.build()
        for path, kind in kinds.items():
            owner = module.get_submodule(path.rpartition(".")[0])
            rows, columns = owner.weight.shape
            del owner.weight
            owner.weight = QuantizedMatrix(kind, rows, columns)
    allocate_parameters(module, torch.zeros)
    return module
