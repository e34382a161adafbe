"""The family of --model-factory: a user's blocks, from padded token ids to logits."""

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
    can_start_empty = False
    is_thread_safe = False
    can_be_tuned = False
    can_be_exported = False

    def blocks(self, objective: Objective) -> list[Block]:
        assert self.config.factory
        sizes = self.vocabulary.source.size, self.vocabulary.target.size
        factory = partial(find_factory(self.config.factory), self.config, *sizes)
        # Seeded as a block is: modules that the function builds at once must match in all lanes.
        blocks = as_blocks(seeded(factory, self.seed, "factory"), ("source", "target"))
        if len(blocks[-1].writes) > 1:
            raise UserError(
                f"the last block writes {', '.join(blocks[-1].writes)}; expected the logits alone."
            )
        blocks = [
            block._replace(shapes=block.shapes and partial(_declared_shapes, block))
            for block in blocks
        ]
        finish = partial(_loss_sums, sizes[1], objective)
        ends = Ends(partial(_padded_tokens, self.vocabulary.pad), finish, objective.metrics)
        return adapt(blocks, ends, UncachedDecodingWrapper)


class UncachedDecodingWrapper(Adapter):
    """Decodes without a cache, by running the module anew on all the tokens so far."""

    def start(self, context: Context, *values: Any) -> None:
        """Keep the reads that stay the same for every token, and begin with empty targets."""
        wiring, data = self.wiring, context.data
        incoming = iter(values)
        fixed = {
            name: self.ends.input(data, name) if name in wiring.fed else next(incoming)
            for name in wiring.reads
            if name not in wiring.per_token_reads
        }
        sentences = len(data.source.lengths)
        _check_rows(fixed, sentences)
        rows = torch.arange(sentences, device=data.labels.device)
        context.caches[self] = fixed, rows, rows.new_empty(sentences, 0)

    def step(self, context: Context, *values: Any) -> Any:
        """Add a token to each hypothesis, and run the module on the whole prefixes."""
        wiring, step, incoming = self.wiring, context.data, iter(values)
        fixed, rows, target = context.caches[self]
        rows = rows[step.parents]
        target = torch.cat([target[step.parents], step.tokens[:, None]], 1)
        context.caches[self] = fixed, rows, target
        known = map_tensors(lambda tensor: tensor[rows] if tensor.dim() else tensor, fixed)
        if "target" in wiring.fed:
            known["target"] = target.clone()
        arguments = [known[name] if name in known else next(incoming) for name in wiring.reads]
        result = wiring.call(self.module, arguments)
        return result[:, -1].__getitem__ if wiring.is_last else result


def _padded_tokens(pad: int, data: DevicePairs, side: str) -> Tensor:
    """Return a chunk's source or target tokens as [sentences, length], filled up with `pad`."""
    packed: Packed = getattr(data, side)
    padded = packed.tokens.new_full((len(packed.rows),), pad)
    return padded.index_copy_(0, packed.slots, packed.tokens).view(-1, packed.width)


def _loss_sums(
    vocab: int, objective: Objective, data: DevicePairs, logits: Any
) -> tuple[Tensor, ...]:
    """Check the logits' shape, and return the objective's metrics over the target's tokens."""
    expected = [len(data.target.lengths), data.target.width, vocab]
    actual = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if actual != expected:
        raise UserError(
            f"the last block returned {actual}; expected logits of "
            f"[sentences, target length, target vocabulary], here {expected}."
        )
    logits = data.target.unpad(logits).to(torch.promote_types(logits.dtype, torch.float32))
    views = data.views
    return objective.sums(logits.view(views, -1, vocab), data.labels.view(views, -1)).unbind()


def _declared_shapes(block: Block, pairs: Pairs) -> list[Shape]:
    """Call a user's `shapes` function with the chunk's padded sizes, and check its result."""
    shapes: Callable = block.shapes  # type: ignore[assignment]
    data = pairs.to("cpu")
    declared = shapes(pairs.sentences, data.source.width, data.target.width)
    if len(declared) != len(block.writes) or not all(
        isinstance(shape, Sequence) for shape in declared
    ):
        raise UserError(
            f"the shapes of block {block.name} are {declared}; expected a list of "
            f"{len(block.writes)} shape(s), one for each write."
        )
    return [tuple(shape) for shape in declared]


def _check_rows(values: dict[str, Any], sentences: int) -> None:
    """Raise unless all that belongs to a sentence is a tensor's row, which a search can reorder."""
    for name, value in values.items():
        holders = [holder for holder, t in hidden_tensors(value) if t.shape[:1] == (sentences,)]
        if holders := holders + _per_sentence_lists(value, sentences):
            raise UserError(
                f"{name!r} has {an_object(holders[0])} with an entry for each sentence. To "
                f"translate, what the target side reads must be tensors, alone or in "
                f"{CONTAINERS}."
            )
        for tensor in tensors_in(value):
            if tensor.dim() and len(tensor) != sentences:
                raise UserError(
                    f"{name!r} has shape {list(tensor.shape)} for {sentences} sentence(s). To "
                    "translate, what the target side reads must have one row for each sentence."
                )


def _per_sentence_lists(value: Any, sentences: int) -> list[list]:
    """Find the lists within a value that seem to have one plain entry for each sentence."""
    if isinstance(value, list) and len(value) == sentences > 1 and not tensors_in(value):
        return [value]
    parts = (parts_of(value) or {}).values()
    return [entries for part in parts for entries in _per_sentence_lists(part, sentences)]
