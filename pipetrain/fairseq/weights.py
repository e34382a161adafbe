"""Rearranging fairseq's parameters into the blocks' own."""

import re
from pathlib import Path

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.schema import ModelConfig

# fairseq 0.12.2 saves these in each encoder layer for an inference shortcut, and never trains them.
_UNUSED = re.compile(r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)")
_FUSED = re.compile(r"(.+_attn)\.in_proj_(weight|bias)")
_EMBEDDING_COLUMNS = re.compile(r"(.+\.embed_tokens)\.\d+\.weight")

# Our name -> the fairseq parameters whose rows it stacks, and the shape of each (None: any size).
Layout = dict[str, tuple[list[str], tuple[int | None, ...]]]


def rearrange(parameters: dict[str, Tensor], model: ModelConfig, path: Path) -> dict[str, Tensor]:
    """New float32 tensors. Serves the weights and Adam's moments alike."""
    given = _regrouped(parameters)
    layout = _layout(model)
    expected = {name for names, _ in layout.values() for name in names}
    for problem, names in (
        ("has parameters that pipetrain's transformer lacks", given.keys() - expected),
        ("lacks parameters that its settings call for", expected - given.keys()),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise UserError(
                f"{path} {problem}: {', '.join(sorted(names)[:3])}{more}. "
                "Expected fairseq's standard transformer; run this model with fairseq."
            )
    for parts, shape in layout.values():
        for name in parts:
            found = tuple(given[name].shape)
            wanted = tuple(found[0] if size is None else size for size in shape)
            if found != wanted:
                raise UserError(
                    f"{path} has {name} of shape {found}, but its settings call for {wanted}. "
                    "Expected fairseq's standard transformer; run this model with fairseq."
                )
    return {
        ours: torch.cat([given[name].detach() for name in parts]).float()
        for ours, (parts, _) in layout.items()
    }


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


def _layout(model: ModelConfig) -> Layout:
    layout: Layout = {}

    def table(ours: str, theirs: str, width: int) -> None:
        layout[f"{ours}.weight"] = ([f"{theirs}.weight"], (None, width))

    def module(ours: str, theirs: list[str], *shape: int) -> None:
        layout[f"{ours}.weight"] = ([f"{name}.weight" for name in theirs], shape)
        layout[f"{ours}.bias"] = ([f"{name}.bias" for name in theirs], shape[:1])

    def layer(side: str, index: int, width: int, hidden: int) -> None:
        ours, theirs = f"{side}.{index}", f"{side}.layers.{index}"
        qkv = [f"{theirs}.self_attn.{letter}_proj" for letter in "qkv"]
        module(f"{ours}.attention.qkv", qkv, width, width)
        module(f"{ours}.attention.out", [f"{theirs}.self_attn.out_proj"], width, width)
        module(f"{ours}.attention_norm", [f"{theirs}.self_attn_layer_norm"], width)
        if side == "decoder":
            qkv = [f"{theirs}.encoder_attn.{letter}_proj" for letter in "qkv"]
            module(f"{ours}.cross_attention.query", qkv[:1], width, width)
            module(f"{ours}.cross_attention.key_value", qkv[1:], width, model.encoder_embed_dim)
            module(f"{ours}.cross_attention.out", [f"{theirs}.encoder_attn.out_proj"], width, width)
            module(f"{ours}.cross_attention_norm", [f"{theirs}.encoder_attn_layer_norm"], width)
        module(f"{ours}.feed_forward.expand", [f"{theirs}.fc1"], hidden, width)
        module(f"{ours}.feed_forward.contract", [f"{theirs}.fc2"], width, hidden)
        module(f"{ours}.feed_forward_norm", [f"{theirs}.final_layer_norm"], width)

    table("source_embedding", "encoder.embed_tokens", model.encoder_embed_dim)
    for index in range(model.encoder_layers):
        layer("encoder", index, model.encoder_embed_dim, model.encoder_ffn_embed_dim)
    if model.encoder_normalize_before:
        module("encoder_norm.norm", ["encoder.layer_norm"], model.encoder_embed_dim)
    if not model.share_all_embeddings:
        table("target_embedding", "decoder.embed_tokens", model.decoder_embed_dim)
    for index in range(model.decoder_layers):
        layer("decoder", index, model.decoder_embed_dim, model.decoder_ffn_embed_dim)
    if model.decoder_normalize_before:
        module("output.norm", ["decoder.layer_norm"], model.decoder_embed_dim)
    if not model.share_decoder_input_output_embed:
        table("output", "decoder.output_projection", model.decoder_embed_dim)
    return layout
