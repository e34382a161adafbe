"""The model that is being exported, and the helpers that all formats share."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.weight_mapping import select_tensors
from pipetrain.models.families import family_of
from pipetrain.models.layers.positions import sinusoids
from pipetrain.models.transformer import TransformerFamily
from pipetrain.models.tuned_weights import merge_adapters, merge_trained_rows
from pipetrain.models.tuning import without_tuning
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config

SIDES = {"encoder": "source", "decoder": "target"}
TABLES = ("source_embedding.weight", "target_embedding.weight", "output.weight")


@dataclass(frozen=True)
class ExportModel:
    """Holds a model's config, tokenizer and weights, and derives what the exporters need."""

    config: Config
    tokenizer: SubwordTokenizer | PretrainedTokenizer | DecoderOnlyTokenizer
    stored: TensorSource
    """The weights as a checkpoint has them: adapters apart, and a tied one under its first name."""
    extends_limit: bool = False
    """Whether a translation that reaches the length limit is tried again with a longer one."""

    @cached_property
    def family(self) -> TransformerFamily:
        family = family_of(self.config.model)(self.config.model, self.tokenizer.vocabulary)
        assert isinstance(family, TransformerFamily)
        return family

    @cached_property
    def tie_owners(self) -> dict[str, str]:
        """Map each later name of a tied weight to its first name, under which it is stored."""
        tied = [name for name, tie in zip(TABLES, self.family.ties(), strict=True) if tie]
        owners = dict.fromkeys(tied[1:], tied[0]) if tied else {}
        for side in SIDES:
            stack = self.family.stack(side)
            if stack.positions == "relative":
                for index in range(1, stack.layers):
                    owners[f"{side}.{index}.attention.relative"] = f"{side}.0.attention.relative"
        return owners

    @cached_property
    def weights(self) -> TensorSource:
        """Return the weights with adapters merged, and with every token table even if tied."""
        weights = merge_adapters(self.stored, self.family)
        copies = {
            f"model/{n}": f"model/{self.tie_owners[n]}" for n in TABLES if n in self.tie_owners
        }
        return weights | select_tensors(weights, copies)

    def without_adapters(self) -> "ExportModel":
        """Return the model that the adapters adapt. It has the trained rows of new tokens."""
        weights = merge_trained_rows(self.stored)
        plain = {key: key for key in weights.specs if ".lora." not in key}
        config = replace(self.config, model=without_tuning(self.config.model))
        return replace(self, config=config, stored=select_tensors(weights, plain))

    @cached_property
    def grouped_heads(self) -> dict[str, int]:
        """Return the number of key-value heads of each side that has grouped-query attention."""
        part_sizes, heads = self.family.part_sizes(), {}
        for side in SIDES:
            query_rows, key_rows, _ = part_sizes[f"{side}.0.attention.qkv.weight"]
            if key_rows != query_rows:
                heads[side] = key_rows // self.family.stack(side).head_dim
        return heads

    def positions(self, side: str) -> Tensor:
        """Return the position embeddings of the encoder or decoder, from the first token on."""
        stack = self.family.stack(side)
        if stack.positions == "learned":
            table = self.weights.read(f"model/{SIDES[side]}_embedding.positions")
            return table[stack.first_position :]
        return sinusoids(stack, getattr(self.config.model, f"max_{SIDES[side]}_positions"))

    @property
    def max_output_length(self) -> int:
        """Return the output limit of the longest source, for tools with one limit for all."""
        model, search = self.config.model, self.config.generation
        longest = search.max_len_a * model.max_source_positions + search.max_len_b
        return int(min(longest, model.max_target_positions - 1))


def unsupported_error(tool: str, what: str, advice: str) -> UserError:
    """Return the error for a model that `tool` has no way to represent."""
    return UserError(f"{tool} cannot express this model: {what}. {advice}")


def unique_tokens(tokens: Iterable[str | None]) -> list[str]:
    """Give every row a distinct token, for tools that go by name. The last duplicate keeps it."""
    tokens = list(tokens)
    last_row = {token: row for row, token in enumerate(tokens) if token is not None}
    return [
        t if t and last_row[t] == row else f"<unused row {row}>" for row, t in enumerate(tokens)
    ]


def as_json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
