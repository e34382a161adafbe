"""Rearranging fairseq's parameters into the blocks' own."""

import re
from pathlib import Path

import torch
from torch import Tensor

from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.errors import UserError
from pipetrain.interop.naming import stack_weights
from pipetrain.models.families import family_of
from pipetrain.models.family import Family
from pipetrain.runtime.optimizer import FIRST_STEP
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import ModelConfig

# fairseq 0.12.2 saves these in each encoder layer for an inference shortcut, and never trains them.
_SHORTCUT = r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
_UNUSED = re.compile(rf"{_SHORTCUT}|classification_heads\..+")
_BY_TOKEN = (".embed_tokens.weight", ".output_projection.weight")
_FUSED = re.compile(r"(.+_attn)\.in_proj_(weight|bias)")
_EMBEDDING_COLUMNS = re.compile(r"(.+\.embed_tokens)\.\d+\.weight")


def rearrange(
    group: str, parameters: dict[str, Tensor], model: ModelConfig, path: Path
) -> TensorSource:
    """Under the keys `group/NAME`. Serves the weights and Adam's moments alike."""
    given = _regrouped(parameters)
    family = _family(given, model)
    try:
        return stack_weights(TensorSource.of(given), family, group)
    except LookupError as error:
        raise UserError(
            f"{path} {error.args[0]}. "
            "Expected fairseq's standard transformer; run this model with fairseq."
        ) from None


def first_steps(
    steps: dict[str, int], parameters: dict[str, Tensor], model: ModelConfig
) -> TensorSource:
    """For the weights with fewer `steps` than others: fairseq skips one that has no gradient."""
    most = max(steps.values(), default=0)
    behind = {name: most - count for name, count in steps.items() if count < most}
    if not behind:
        return TensorSource.of({})
    # Small tensors stand in for the parameters, to be split and joined as those are.
    given = _regrouped({name: torch.full((3, 1), lag + 1) for name, lag in behind.items()})
    family = _family(_regrouped(parameters), model)
    names = family.weight_names()
    late = [name for name in family.outline() if names[name][0] in given]
    return TensorSource.of({f"{FIRST_STEP}/{name}": given[names[name][0]].min() for name in late})


def _family(parameters: dict[str, Tensor], model: ModelConfig) -> Family:
    source = len(parameters.get("encoder.embed_tokens.weight", ()))
    target = len(parameters.get("decoder.embed_tokens.weight", ())) or source
    return family_of(model)(model, dictionary_vocabulary(source, target))


def without_mask(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Less the last token's rows."""
    return {name: t[:-1] if name.endswith(_BY_TOKEN) else t for name, t in parameters.items()}


def _regrouped(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits the fused projections of old releases and joins --num-embedding-chunks."""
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
    return _UNUSED.fullmatch(name) is not None
