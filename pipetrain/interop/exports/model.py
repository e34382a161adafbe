"""A model on its way out: what every format needs to know of it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.interop.naming import select_tensors
from pipetrain.models.adapting import merged, with_rows_merged
from pipetrain.models.families import family_of
from pipetrain.models.layers.positions import sinusoids
from pipetrain.models.transformer import TransformerFamily
from pipetrain.models.tuning import without_tuning
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config
from pipetrain.schema.pretrained import Pretrained

SIDES = {"encoder": "source", "decoder": "target"}
TABLES = ("source_embedding.weight", "target_embedding.weight", "output.weight")


@dataclass(frozen=True)
class Model:
    config: Config
    tokenizer: SubwordTokenizer | PretrainedTokenizer
    stored: TensorSource
    """As in a checkpoint: adapters apart, and a tied weight under its first name."""

    @cached_property
    def family(self) -> TransformerFamily:
        family = family_of(self.config.model)(self.config.model, self.tokenizer.vocabulary)
        assert isinstance(family, TransformerFamily)
        return family

    @property
    def details(self) -> Pretrained | None:
        text = self.config.model.pretrained
        return Pretrained.parse(text) if text else None

    @cached_property
    def owners(self) -> dict[str, str]:
        """For each name of a tied weight but the first, that first one."""
        tied = [name for name, tie in zip(TABLES, self.family.ties(), strict=True) if tie]
        owners = dict.fromkeys(tied[1:], tied[0]) if tied else {}
        for side in SIDES:
            stack = self.family.stack(side)
            for index in range(1, stack.layers if stack.positions == "relative" else 0):
                owners[f"{side}.{index}.attention.relative"] = f"{side}.0.attention.relative"
        return owners

    @cached_property
    def weights(self) -> TensorSource:
        """With the adapters merged, and the three tables of tokens whether tied or not."""
        weights = merged(self.stored, self.family)
        copies = {f"model/{name}": f"model/{self.owners.get(name, name)}" for name in TABLES}
        return weights | select_tensors(weights, copies)

    def without_adapters(self) -> "Model":
        """Return the model that the adapters adapt. It has the trained rows of new tokens."""
        weights = with_rows_merged(self.stored)
        plain = {key: key for key in weights.specs if ".lora." not in key}
        config = replace(self.config, model=without_tuning(self.config.model))
        return Model(config, self.tokenizer, select_tensors(weights, plain))

    def positions(self, side: str) -> Tensor:
        """What is added to the embeddings, from a sentence's first token on."""
        stack = self.family.stack(side)
        if stack.positions == "learned":
            table = self.weights.read(f"model/{SIDES[side]}_embedding.positions")
            return table[stack.first_position :]
        return sinusoids(stack, getattr(self.config.model, f"max_{SIDES[side]}_positions"))

    @property
    def length_limit(self) -> int:
        """That of the longest source, for tools that have one limit for all sentences."""
        model, search = self.config.model, self.config.generation
        longest = search.max_len_a * model.max_source_positions + search.max_len_b
        return int(min(longest, model.max_target_positions - 1))


def cannot(tool: str, what: str, advice: str) -> UserError:
    return UserError(f"{tool} cannot express this model: {what}. {advice}")


def unique(tokens: Iterable[str | None]) -> list[str]:
    """A name for every row, for tools that go by names. A repeated one belongs to its last row."""
    tokens = list(tokens)
    last = {token: row for row, token in enumerate(tokens) if token is not None}
    return [t if t and last[t] == row else f"<unused row {row}>" for row, t in enumerate(tokens)]


def as_json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
