"""The family of --model-factory: a user's blocks, from padded token ids to logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.models.custom.factory import find_factory
from pipetrain.models.custom.user_blocks import as_blocks
from pipetrain.models.custom.wrapper import BlockWrapper, ModelIO, wrap_blocks
from pipetrain.models.family import Family
from pipetrain.models.pairs import DevicePairs, Pairs
from pipetrain.objectives.objective import Objective
from pipetrain.operators import Packed
from pipetrain.planning.blocks import Block, Shape, describe_type
from pipetrain.runtime.building import call_with_seed
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import (
    CONTAINERS,
    container_items,
    hidden_tensors,
    map_tensors,
    tensors_in,
)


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
        blocks = as_blocks(call_with_seed(factory, self.seed, "factory"), ("source", "target"))
        if len(blocks[-1].writes) > 1:
            raise UserError(
                f"the last block writes {', '.join(blocks[-1].writes)}; expected the logits alone."
            )
        blocks = [
            block._replace(shapes=block.shapes and partial(_declared_shapes, block))
            for block in blocks
        ]
        finish = partial(_loss_sums, sizes[1], objective)
        ends = ModelIO(partial(_padded_tokens, self.vocabulary.pad), finish, objective.metrics)
        return wrap_blocks(blocks, ends, UncachedDecodingWrapper)


class UncachedDecodingWrapper(BlockWrapper):
    """Decodes without a cache, by running the module anew on all the tokens so far."""

    def prefill(self, context: Context, *values: Any) -> Any:
        """Keep the reads that no token changes, and run on the prompts, which are equally long."""
        wiring, data, incoming = self.wiring, context.data, iter(values)
        assert not data.target.has_padding
        reads = {
            name: self.ends.input(data, name) if name in wiring.model_inputs else next(incoming)
            for name in wiring.reads
        }
        fixed = {name: value for name, value in reads.items() if name not in wiring.per_token_reads}
        target = self.ends.input(data, "target")
        _check_rows(fixed, len(target))
        context.caches[self] = fixed, torch.arange(len(target), device=target.device), target
        from_blocks = [name for name in wiring.reads if name not in wiring.model_inputs]
        return self._run(context, [reads[name] for name in from_blocks if name not in fixed])

    def step(self, context: Context, *values: Any) -> Any:
        """Append the step's tokens to their parents' targets, and run on those."""
        step, (fixed, sentences, target) = context.data, context.caches[self]
        target = torch.cat([target[step.parents], step.tokens[:, None]], 1)
        context.caches[self] = fixed, sentences[step.parents], target
        return self._run(context, values)

    def _run(self, context: Context, changing: Sequence[Any]) -> Any:
        """Call the module with a row of the cached reads for each hypothesis."""
        wiring, incoming = self.wiring, iter(changing)
        fixed, sentences, target = context.caches[self]
        known = map_tensors(lambda tensor: tensor[sentences] if tensor.dim() else tensor, fixed)
        if "target" in wiring.model_inputs:
            known["target"] = target.clone()
        arguments = [known[name] if name in known else next(incoming) for name in wiring.reads]
        result = wiring.call(self.module, arguments)
        return result[:, -1].__getitem__ if wiring.is_last else result


def _padded_tokens(pad: int, data: DevicePairs, side: str) -> Tensor:
    """Return a chunk's source or target tokens as [sentences, length], filled up with `pad`."""
    packed: Packed = getattr(data, side)
    return packed.pad(packed.tokens, pad).clone()


def _loss_sums(
    vocab: int, objective: Objective, data: DevicePairs, logits: Any
) -> tuple[Tensor, ...]:
    """Check the logits' shape, and return the objective's metrics over the target's tokens."""
    expected = [len(data.target.lengths), data.target.max_length, vocab]
    actual = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if actual != expected:
        raise UserError(
            f"the last block returned {actual}; expected logits of "
            f"[sentences, target length, target vocabulary], here {expected}."
        )
    return objective.compute(data.target.unpad(logits), data, Context(data)).unbind()


def _declared_shapes(block: Block, pairs: Pairs) -> list[Shape]:
    """Call a user's `shapes` function with the chunk's padded sizes, and check its result."""
    shapes: Callable = block.shapes  # type: ignore[assignment]
    data = pairs.to("cpu")
    declared = shapes(pairs.sentences, data.source.max_length, data.target.max_length)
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
                f"{name!r} has {describe_type(holders[0])} with an entry for each sentence. To "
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
    parts = (container_items(value) or {}).values()
    return [entries for part in parts for entries in _per_sentence_lists(part, sentences)]
