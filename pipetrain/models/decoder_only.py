"""Hugging Face's decoder-only families, as options and names over the transformer's layers."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pipetrain.models.family import WeightNames
from pipetrain.models.layers.embedding import Embedding
from pipetrain.models.layers.output import Output
from pipetrain.models.layers.rotary import Rotary
from pipetrain.models.layers.stack import Stack
from pipetrain.models.layers.transformer_layer import DecoderOnlyLayer
from pipetrain.models.pretrained import PretrainedFamily
from pipetrain.models.prompted_pairs import PromptedPairs
from pipetrain.models.transformer import hidden_shapes, layer_cost, make_block, weights_and_biases
from pipetrain.objectives.objective import Objective, Rows
from pipetrain.planning.blocks import Block


@dataclass(frozen=True)
class Architecture:
    """How one type of model differs from Llama, beyond what its config says."""

    biased: tuple[str, ...] = ()
    head_norm: str = ""
    head_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    gemma_norms: bool = False
    """Norms scale by 1 + w, and stand after each sublayer as well as before it."""
    scaled_embedding: bool = False


ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(),
    "qwen2": Architecture(biased=("q", "k", "v")),
    "qwen3": Architecture(head_norm="before"),
    "gemma2": Architecture(gemma_norms=True, scaled_embedding=True),
    "gemma3_text": Architecture(gemma_norms=True, scaled_embedding=True, head_norm="before"),
    "hunyuan_v1_dense": Architecture(
        head_norm="after", head_norm_names=("query_layernorm", "key_layernorm")
    ),
}


class DecoderOnlyFamily(PretrainedFamily):
    """A model that reads a prompt, which holds the source, and goes on with the target."""

    decoder_layer = DecoderOnlyLayer
    has_encoder = False

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.details.type]

    def stack(self, side: str = "decoder") -> Stack:
        """Return the options of the layers that see the whole text."""
        details, architecture, stack = self.details, self.architecture, super().stack("decoder")
        biased = architecture.biased
        if details.attention_bias:
            biased += ("q", "k", "v", "out")
        if details.mlp_bias:
            biased += ("ffn_in", "ffn_out")
        return replace(
            stack,
            key_value_heads=details.key_value_heads,
            head_dim=details.head_width,
            gated=True,
            bias=False,
            biased=biased,
            score_scale=(details.query_scalar or details.head_width) ** -0.5,
            score_cap=details.attention_cap,
            rms_norm=True,
            norm_eps=details.norm_eps,
            zero_centered_norm=architecture.gemma_norms,
            branch_norms=architecture.gemma_norms,
            head_norm=architecture.head_norm,
            embedding_scale=stack.embed_dim**0.5 if architecture.scaled_embedding else 1.0,
            positions="rotary",
            rotary=Rotary.of(details.head_width, details.rope),
            output_cap=details.logit_cap,
        )

    def layer_stacks(self) -> list[Stack]:
        """Return each layer's options. The last drops the prompts, so LayerDrop cannot skip it."""
        details, full = self.details, self.stack()
        rotary = Rotary.of(details.head_width, details.windowed_rope or details.rope)
        windowed = replace(full, window=details.window, rotary=rotary)
        stacks = [windowed if n in details.windowed_layers else full for n in range(full.layers)]
        return [*stacks[:-1], replace(stacks[-1], drops_prompt=True, layerdrop=0.0)]

    def blocks(self, objective: Objective) -> list[Block]:
        stack, vocab, fixed_row = self.stack(), self.vocabulary.target.size, self.details.fixed_row
        tie = {"weight": "embedding"} if self.config.share_decoder_input_output_embed else {}
        all_rows = partial(hidden_shapes, "decoder_tokens", stack.embed_dim)
        target_rows = partial(hidden_shapes, "target_tokens", stack.embed_dim)
        embedding = partial(Embedding, stack, vocab, None if fixed_row < 0 else fixed_row, True)
        layers = [
            make_block(
                stack,
                f"decoder.{index}",
                partial(self.decoder_layer, layer_stack),
                reads=("target",),
                shapes=target_rows if layer_stack.drops_prompt else all_rows,
                variant=layer_stack.drops_prompt,
                kind="decoder layer",
                cost=layer_cost(stack),
                cached=2 * stack.key_value_heads * stack.head_dim,
            )
            for index, layer_stack in enumerate(self.layer_stacks())
        ]
        return [
            make_block(
                stack, "target_embedding", embedding, kind="embedding", shapes=all_rows, shares=tie
            ),
            *layers,
            make_block(
                stack,
                "output",
                partial(Output, stack, vocab, objective),
                reads=("target",),
                writes=objective.metrics,
                shares=tie,
                cost=stack.embed_dim * vocab,
            ),
        ]

    def pack(self, sources: Rows, targets: Rows, views: int = 1) -> PromptedPairs:
        return PromptedPairs(sources, targets, views)

    def prompts(self, sources: Rows) -> list[list[int]]:
        return [source.tolist() for source in sources]

    def prefill_data(self, sources: Rows) -> PromptedPairs:
        """A target of one token adds no row, and has the prompt's last row predict it."""
        return PromptedPairs(sources, [np.zeros(1, np.int64)] * len(sources))

    @property
    def template_length(self) -> int:
        return self.vocabulary.source.empty_length

    def weight_names(self) -> WeightNames:
        query_norm, key_norm = self.architecture.head_norm_names
        layer = {
            "attention.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
            "attention.out": ["self_attn.o_proj"],
            "attention.query_norm": [f"self_attn.{query_norm}"],
            "attention.key_norm": [f"self_attn.{key_norm}"],
            "attention_norm": ["input_layernorm"],
            "feed_forward.expand": ["mlp.gate_proj", "mlp.up_proj"],
            "feed_forward.contract": ["mlp.down_proj"],
            "feed_forward_norm": ["post_attention_layernorm"],
        }
        if self.architecture.gemma_norms:
            layer |= {
                "attention_output_norm": ["post_attention_layernorm"],
                "feed_forward_norm": ["pre_feedforward_layernorm"],
                "feed_forward_output_norm": ["post_feedforward_layernorm"],
            }
        modules: WeightNames = {
            f"decoder.{index}.{ours}": tuple(f"model.layers.{index}.{part}" for part in theirs)
            for index in range(self.config.decoder_layers)
            for ours, theirs in layer.items()
        }
        modules |= {
            "target_embedding": ("model.embed_tokens",),
            "output.norm": ("model.norm",),
            "output": ("lm_head",),
        }
        return weights_and_biases(modules)
