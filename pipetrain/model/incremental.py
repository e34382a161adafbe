"""Running the transformer a token at a time, with every block staying on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.model.attention import History, Memory
from pipetrain.model.layers import DecoderLayer, EncoderLayer
from pipetrain.model.pairs import Pairs
from pipetrain.runtime.context import Context


@dataclass
class _CachedLayer:
    layer: DecoderLayer
    device: torch.device
    history: History
    memory: Memory


class CachedDecoder:
    """Encodes the sources once, then keeps each layer's keys and values from step to step."""

    def __init__(
        self, modules: Mapping[str, Any], sources: Sequence[np.ndarray], context: Context
    ) -> None:
        self._context = context
        self._embedding, self._output = modules["target_embedding"], modules["output"]
        self.device = self._output.weight.device
        self._position = 0
        pairs = Pairs(sources, [source[-1:] for source in sources])
        on = cache(lambda device: replace(context, data=pairs.to(device)))

        x = modules["source_embedding"](on(modules["source_embedding"].weight.device))
        for layer, device in _layers(modules, "encoder"):
            x = layer(on(device), x.to(device))
        norm = modules["encoder_norm"]
        x = norm(context, x.to(next(norm.parameters(), x).device))
        self._layers = []
        for layer, device in _layers(modules, "decoder"):
            x = x.to(device)
            memory = layer.cross_attention.read(context, x, on(device).data.source)
            self._layers.append(_CachedLayer(layer, device, History(), memory))

    def step(self, tokens: Tensor) -> Tensor:
        x = self._embedding.step(tokens.to(self._embedding.weight.device), self._position)
        self._position += 1
        for cached in self._layers:
            x = cached.layer.step(self._context, x.to(cached.device), cached.history, cached.memory)
        return self._output.logits(self._context, x.to(self.device))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        for cached in self._layers:
            cached.history.order = hypotheses.to(cached.device)
            if sentences is not None:
                cached.memory = cached.memory.select(sentences.to(cached.device))


def _layers(modules: Mapping[str, Any], side: str) -> list[tuple[Any, torch.device]]:
    layers: list[EncoderLayer | DecoderLayer] = []
    while (name := f"{side}.{len(layers)}") in modules:
        layers.append(modules[name])
    return [(layer, layer.attention_norm.weight.device) for layer in layers]
