"""A user's own model in the launcher: from padded token ids to logits, in `pipetrain.Block`s."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api.adapter import Ends, engine_blocks
from pipetrain.api.block import as_blocks
from pipetrain.errors import UserError
from pipetrain.model.factory import find_factory
from pipetrain.model.loss import smoothed_loss
from pipetrain.model.pairs import PAD, DevicePairs, Packed, Pairs
from pipetrain.planning.blocks import Block, Shape
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import map_tensors, tensors_in
from pipetrain.runtime.weights import build_block
from pipetrain.schema import ModelConfig


def custom_blocks(
    config: ModelConfig, source_vocab: int, target_vocab: int, smoothing: float, seed: int
) -> list[Block]:
    assert config.factory
    factory = partial(find_factory(config.factory), config, source_vocab, target_vocab)
    # Seeded as a block is, since modules that the function builds at once must match in all lanes.
    model: Any = build_block(Block("factory", factory), seed)
    own = as_blocks(model, ("source", "target"))
    if len(own[-1].writes) > 1:
        raise UserError(
            f"the last block writes {', '.join(own[-1].writes)}; expected the logits alone."
        )
    ends = Ends(_input, partial(_loss, target_vocab, smoothing), ("loss", "nll_loss"))
    return [
        replace(block, shapes=partial(_shapes, user.shapes, user.name, len(user.writes)))
        if user.shapes
        else block
        for block, user in zip(engine_blocks(own, ends), own, strict=True)
    ]


def _input(data: DevicePairs, side: str) -> Tensor:
    packed: Packed = getattr(data, side)
    padded = packed.tokens.new_full((len(packed.rows),), PAD)
    return padded.index_copy_(0, packed.slots, packed.tokens).view(-1, packed.width)


def _loss(vocab: int, smoothing: float, data: DevicePairs, logits: Any) -> tuple[Tensor, Tensor]:
    expected = [len(data.target.lengths), data.target.width, vocab]
    found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if found != expected:
        raise UserError(
            f"the last block returned {found}; expected logits of "
            f"[sentences, target length, target vocabulary], here {expected}."
        )
    dtype = torch.promote_types(logits.dtype, torch.float32)
    log_probs = data.target.unpad(logits).log_softmax(1, dtype=dtype)
    return smoothed_loss(log_probs, data.labels, smoothing)


def _shapes(shapes: Callable, name: str, writes: int, pairs: Pairs) -> list[Shape]:
    data = pairs.to("cpu")
    found = shapes(pairs.sentences, data.source.width, data.target.width)
    if len(found) != writes or not all(isinstance(shape, Sequence) for shape in found):
        raise UserError(
            f"the shapes of block {name} are {found}; expected a list of {writes} shape(s), "
            "one for each write."
        )
    return [tuple(shape) for shape in found]


class RerunDecoder:
    """Runs the blocks that depend on the target anew for every token, and the others once."""

    def __init__(
        self,
        blocks: Sequence[Block],
        modules: Mapping[str, Any],
        sources: Sequence[np.ndarray],
        context: Context,
    ) -> None:
        self._adapters, self._dtype = [modules[block.name] for block in blocks], context.dtype
        weights = (w for adapter in reversed(self._adapters) for w in adapter.parameters())
        self.device = next(weights, torch.empty(0)).device
        data = Pairs(sources, [source[-1:] for source in sources]).to(self.device)
        self._target = torch.empty(len(sources), 0, dtype=torch.long, device=self.device)
        self._rows = torch.arange(len(sources), device=self.device)

        # For each block that runs anew, the values that it reads from blocks that do not.
        self._steps: list[tuple[Any, dict[str, Any]]] = []
        values, changing = {"source": _input(data, "source")}, {"target"}
        for adapter in self._adapters:
            wiring = adapter.wiring
            if changing.isdisjoint(wiring.reads) and not wiring.is_last:
                self._run(adapter, values)
                changing.difference_update(wiring.writes)
            else:
                fixed = {name: values[name] for name in wiring.reads if name not in changing}
                _check_rows(fixed, len(sources))
                self._steps.append((adapter, fixed))
                changing.update(wiring.writes)

    def step(self, tokens: Tensor) -> Tensor:
        self._target = torch.cat([self._target, tokens[:, None]], dim=1)
        values, spread = {"target": self._target.clone()}, cache(self._for_rows)
        for adapter, fixed in self._steps:
            values |= map_tensors(spread, fixed)
            self._run(adapter, values)
        return values[adapter.wiring.writes[0]][:, -1].to(self.device)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._target, self._rows = self._target[hypotheses], self._rows[hypotheses]

    def _for_rows(self, tensor: Tensor) -> Tensor:
        return tensor[self._rows.to(tensor.device)] if tensor.dim() else tensor

    def _run(self, adapter: Any, values: dict[str, Any]) -> None:
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype is not None):
            adapter.wiring.run(adapter.module, values)


def _check_rows(values: Mapping[str, Any], sentences: int) -> None:
    for name, value in values.items():
        for tensor in tensors_in(value):
            if tensor.dim() and len(tensor) != sentences:
                raise UserError(
                    f"{name!r} has shape {list(tensor.shape)} for {sentences} sentence(s). To "
                    "translate, what the target side reads must have one row for each sentence."
                )
