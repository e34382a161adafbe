"""Hugging Face's encoder-decoder families, as options and names over the transformer's layers."""

from dataclasses import replace

from pipetrain.models.family import WeightNames
from pipetrain.models.layers.stack import Stack
from pipetrain.models.transformer import TransformerFamily, weights_and_biases
from pipetrain.schema.origin import HuggingFaceDetails


class PretrainedFamily(TransformerFamily):
    """What the families from Hugging Face have in common."""

    @property
    def details(self) -> HuggingFaceDetails:
        """What the Hugging Face config says beyond our own keys."""
        details = self.config.origin.huggingface
        assert details is not None
        return details

    def ties(self) -> tuple[bool, bool, bool]:
        source, target, output = super().ties()
        return source or self.details.tied_inputs, target or self.details.tied_inputs, output


class BartFamily(PretrainedFamily):
    """BART, mBART, Marian and M2M-100, which all descend from fairseq's or Marian's transformer."""

    def stack(self, side: str) -> Stack:
        kind = self.details.type
        stack = replace(
            super().stack(side),
            learned_positions=self.details.positions,
            output_bias=kind != "m2m_100",
        )
        if kind == "marian":
            return replace(stack, positions="marian", first_position=0)
        if kind == "m2m_100":
            return replace(stack, first_position=self.vocabulary.pad + 1)
        return stack

    def weight_names(self) -> WeightNames:
        names = super().weight_names()
        return {ours: tuple(f"model.{part}" for part in parts) for ours, parts in names.items()} | {
            "output.weight": ("lm_head.weight",),
            "output.bias": ("final_logits_bias",),
        }


class T5Family(PretrainedFamily):
    """T5 and mT5."""

    def stack(self, side: str) -> Stack:
        details, stack = self.details, super().stack(side)
        return replace(
            stack,
            head_dim=details.head_width,
            gated=details.gated,
            bias=False,
            score_scale=1.0,
            rms_norm=True,
            norm_eps=details.norm_eps,
            positions="relative",
            relative_buckets=details.buckets,
            relative_max_distance=details.max_distance,
            output_scale=stack.embed_dim**-0.5 if details.scaled_output else 1.0,
            final_dropout=stack.dropout,
        )

    def weight_names(self) -> WeightNames:
        modules: WeightNames = {
            "source_embedding": ("encoder.embed_tokens",),
            "encoder_norm.norm": ("encoder.final_layer_norm",),
            "target_embedding": ("decoder.embed_tokens",),
            "output.norm": ("decoder.final_layer_norm",),
            "output": ("lm_head",),
        }
        tables: WeightNames = {}
        for side, last in [("encoder", 1), ("decoder", 2)]:
            dense = f"{last}.DenseReluDense"
            layer = {
                "attention.qkv": [f"0.SelfAttention.{part}" for part in "qkv"],
                "attention.out": ["0.SelfAttention.o"],
                "attention_norm": ["0.layer_norm"],
                "cross_attention.query": ["1.EncDecAttention.q"],
                "cross_attention.key_value": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
                "cross_attention.out": ["1.EncDecAttention.o"],
                "cross_attention_norm": ["1.layer_norm"],
                "feed_forward.expand": [
                    f"{dense}.wi{part}" for part in (["_0", "_1"] if self.details.gated else [""])
                ],
                "feed_forward.contract": [f"{dense}.wo"],
                "feed_forward_norm": [f"{last}.layer_norm"],
            }
            for index in range(self.stack(side).layers):
                for ours, theirs in layer.items():
                    parts = tuple(f"{side}.block.{index}.layer.{part}" for part in theirs)
                    modules[f"{side}.{index}.{ours}"] = parts
            table = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            tables[f"{side}.0.attention.relative"] = (table,)
        return weights_and_biases(modules) | tables
