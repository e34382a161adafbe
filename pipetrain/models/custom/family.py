"""A user's own model in the launcher: from padded token ids to logits, in `pipetrain.Block`s."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.models.custom.adapter import Adapter, Ends, adapt
from pipetrain.models.custom.factory import find_factory
from pipetrain.models.custom.wiring import as_blocks
from pipetrain.models.family import Family
from pipetrain.models.pairs import DevicePairs, Packed, Pairs
from pipetrain.objectives.objective import Objective
from pipetrain.planning.blocks import Block, Shape, an_object
from pipetrain.runtime.building import seeded
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import CONTAINERS, hidden_tensors, map_tensors, parts_of, tensors_in


class CustomFamily(Family):
    """Runs the blocks that --model-factory returns. Nothing can be assumed of a user's code."""

    has_outline = False
    declares_shapes = False
    can_start_empty = False
    is_thread_safe = False
    can_be_tuned = False
    can_be_exported = False

    def blocks(self, objective: Objective) -> list[Block]:
        assert self.config.factory
        sizes = self.vocabulary.source.size, self.vocabulary.target.size
        factory = partial(find_factory(self.config.factory), self.config, *sizes)
        # Seeded as a block is: modules that the function builds at once must match in all lanes.
        own = as_blocks(seeded(factory, self.seed, "factory"), ("source", "target"))
        if len(own[-1].writes) > 1:
            raise UserError(
                f"the last block writes {', '.join(own[-1].writes)}; expected the logits alone."
            )
        own = [block._replace(shapes=block.shapes and partial(_shapes, block)) for block in own]
        finish = partial(_sums, sizes[1], objective)
        ends = Ends(partial(_padded, self.vocabulary.pad), finish, objective.metrics)
        return adapt(own, ends, RerunAdapter)


class RerunAdapter(Adapter):
    """To decode, a block that depends on the target runs anew on all the tokens so far."""

    def start(self, context: Context, *values: Any) -> None:
        wiring, data = self.wiring, context.data
        carried = iter(values)
        fixed = {
            name: self.ends.input(data, name) if name in wiring.fed else next(carried)
            for name in wiring.reads
            if name not in wiring.changing
        }
        sentences = len(data.source.lengths)
        _check_rows(fixed, sentences)
        rows = torch.arange(sentences, device=data.labels.device)
        context.caches[self] = fixed, rows, rows.new_empty(sentences, 0)

    def step(self, context: Context, *values: Any) -> Any:
        wiring, step, carried = self.wiring, context.data, iter(values)
        fixed, rows, target = context.caches[self]
        rows = rows[step.parents]
        target = torch.cat([target[step.parents], step.tokens[:, None]], 1)
        context.caches[self] = fixed, rows, target
        known = map_tensors(lambda tensor: tensor[rows] if tensor.dim() else tensor, fixed)
        if "target" in wiring.fed:
            known["target"] = target.clone()
        arguments = [known[name] if name in known else next(carried) for name in wiring.reads]
        result = wiring.call(self.module, arguments)
        return result[:, -1].__getitem__ if wiring.is_last else result


def _padded(pad: int, data: DevicePairs, side: str) -> Tensor:
    packed: Packed = getattr(data, side)
    padded = packed.tokens.new_full((len(packed.rows),), pad)
    return padded.index_copy_(0, packed.slots, packed.tokens).view(-1, packed.width)


def _sums(vocab: int, objective: Objective, data: DevicePairs, logits: Any) -> tuple[Tensor, ...]:
    expected = [len(data.target.lengths), data.target.width, vocab]
    found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if found != expected:
        raise UserError(
            f"the last block returned {found}; expected logits of "
            f"[sentences, target length, target vocabulary], here {expected}."
        )
    logits = data.target.unpad(logits).to(torch.promote_types(logits.dtype, torch.float32))
    views = data.views
    return objective.sums(logits.view(views, -1, vocab), data.labels.view(views, -1)).unbind()


def _shapes(block: Block, pairs: Pairs) -> list[Shape]:
    shapes: Callable = block.shapes  # type: ignore[assignment]
    data = pairs.to("cpu")
    found = shapes(pairs.sentences, data.source.width, data.target.width)
    if len(found) != len(block.writes) or not all(isinstance(shape, Sequence) for shape in found):
        raise UserError(
            f"the shapes of block {block.name} are {found}; expected a list of "
            f"{len(block.writes)} shape(s), one for each write."
        )
    return [tuple(shape) for shape in found]


def _check_rows(values: dict[str, Any], sentences: int) -> None:
    """The search repeats and drops the rows of tensors, and of nothing else."""
    for name, value in values.items():
        holders = [holder for holder, t in hidden_tensors(value) if t.shape[:1] == (sentences,)]
        for holder in holders + _lists_by_row(value, sentences):
            raise UserError(
                f"{name!r} has {an_object(holder)} with an entry for each sentence. To translate, "
                f"what the target side reads must be tensors, alone or in {CONTAINERS}."
            )
        for tensor in tensors_in(value):
            if tensor.dim() and len(tensor) != sentences:
                raise UserError(
                    f"{name!r} has shape {list(tensor.shape)} for {sentences} sentence(s). To "
                    "translate, what the target side reads must have one row for each sentence."
                )


def _lists_by_row(value: Any, sentences: int) -> list[list]:
    if isinstance(value, list) and len(value) == sentences > 1 and not tensors_in(value):
        return [value]
    parts = (parts_of(value) or {}).values()
    return [found for part in parts for found in _lists_by_row(part, sentences)]
