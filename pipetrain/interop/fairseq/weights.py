"""Rearranging fairseq's parameters into the blocks' own."""

import re
from pathlib import Path

import torch
from torch import Tensor

from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.interop.weight_mapping import stack_weights
from pipetrain.models.families import family_of
from pipetrain.models.family import Family
from pipetrain.runtime.optimizer import FIRST_STEP
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import ModelConfig

# fairseq 0.12.2 saves these in each encoder layer for an inference shortcut, and never trains them.
_SHORTCUT = r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
_UNUSED = re.compile(rf"{_SHORTCUT}|classification_heads\..+")
_TOKEN_TABLES = (".embed_tokens.weight", ".output_projection.weight")
_FUSED = re.compile(r"(.+_attn)\.in_proj_(weight|bias)")
_EMBEDDING_COLUMNS = re.compile(r"(.+\.embed_tokens)\.\d+\.weight")


def convert_parameters(
    group: str, parameters: dict[str, Tensor], model: ModelConfig, path: Path
) -> TensorSource:
    """Return fairseq's tensors as ours, under `group/NAME`. Adam's moments convert the same way."""
    regrouped = _regroup(parameters)
    family = _family(regrouped, model)
    try:
        return stack_weights(TensorSource.of(regrouped), family, group)
    except LookupError as error:
        raise UserError(
            f"{path} {error.args[0]}. "
            "Expected fairseq's standard transformer; run this model with fairseq."
        ) from None


def first_steps(
    steps: dict[str, int], parameters: dict[str, Tensor], model: ModelConfig
) -> TensorSource:
    """Return the optimiser step at which each lagging weight counts as having started.

    A weight's count lags because fairseq's Adam skips a weight that has no gradient.
    """
    most = max(steps.values(), default=0)
    lags = {name: most - count for name, count in steps.items() if count < most}
    if not lags:
        return TensorSource.of({})
    # Small tensors stand in for the parameters, to be split and joined as those are.
    regrouped = _regroup({name: torch.full((3, 1), lag + 1) for name, lag in lags.items()})
    family = _family(_regroup(parameters), model)
    names = family.weight_names()
    late = [name for name in family.outline() if names[name][0] in regrouped]
    return TensorSource.of(
        {f"{FIRST_STEP}/{name}": regrouped[names[name][0]].min() for name in late}
    )


def _family(parameters: dict[str, Tensor], model: ModelConfig) -> Family:
    """Return the model's family, with vocabularies of the sizes that its embeddings have."""
    source = len(parameters.get("encoder.embed_tokens.weight", ()))
    target = len(parameters.get("decoder.embed_tokens.weight", ())) or source
    return family_of(model)(model, dictionary_vocabulary(source, target))


def drop_mask_token(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the last row, that of <mask>, from each token table."""
    return {name: t[:-1] if name.endswith(_TOKEN_TABLES) else t for name, t in parameters.items()}


def _regroup(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split old releases' fused projections, and join the tables of --num-embedding-chunks."""
    result: dict[str, Tensor] = {}
    for name, tensor in parameters.items():
        if fused := _FUSED.fullmatch(name):
            for letter, rows in zip("qkv", tensor.chunk(3), strict=True):
                result[f"{fused[1]}.{letter}_proj.{fused[2]}"] = rows
        elif columns := _EMBEDDING_COLUMNS.fullmatch(name):
            whole = f"{columns[1]}.weight"
            result[whole] = torch.cat([result[whole], tensor], 1) if whole in result else tensor
        elif not is_unused(name):
            result[name] = tensor
    return result


def is_unused(name: str) -> bool:
    """Return whether fairseq saves this parameter without using it to translate."""
    return _UNUSED.fullmatch(name) is not None
