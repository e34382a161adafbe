"""A --model-factory whose blocks pass containers of a user's own classes."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from pipetrain import Block

WIDTH = 16


class Memory(NamedTuple):
    mean: Any
    notes: Any


@dataclass(frozen=True)
class State:
    parts: Any


class Encoder(nn.Embedding):
    def forward(self, source):
        mask = (source != 1)[..., None]
        mean = (super().forward(source) * mask).sum(1) / mask.sum(1)
        return Memory(mean, SimpleNamespace(scale=0.5))


class Decoder(nn.Embedding):
    def forward(self, target, memory):
        return State({"x": (super().forward(target), memory.mean[:, None] * memory.notes.scale)})


class Output(nn.Linear):
    def forward(self, state):
        return super().forward(sum(state.parts["x"]).tanh())


def build(config, source_vocab, target_vocab):
    block = partial(Block, shapes=lambda rows, s, t: [(rows, WIDTH)])
    return [
        block(partial(Encoder, source_vocab, WIDTH), reads="source", writes="memory"),
        block(partial(Decoder, target_vocab, WIDTH), reads=("target", "memory")),
        Block(partial(Output, WIDTH, target_vocab)),
    ]
