"""Wrapping an ordinary torch module so that it runs as a block of the engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipetrain.errors import UserError
from pipetrain.models.custom.buffers import BatchNormStatistics, scratch_buffers
from pipetrain.models.custom.randomness import may_be_random, refuse_unrepeatable, seeded_operators
from pipetrain.models.custom.user_blocks import is_read
from pipetrain.planning.blocks import Block
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import is_differentiable, map_tensors, tensors_in


@dataclass(frozen=True)
class ModelIO:
    """Says how a model takes its inputs from a chunk, and turns its output into results."""

    input: Callable[[Any, str], Any]
    """Takes a chunk's data and a name, and returns the model's input of that name."""
    finish: Callable[[Any, Any], Any]
    """Takes a chunk's data and the last module's output, and returns the results."""
    results: tuple[str, ...]
    """The names of the results."""


@dataclass(frozen=True)
class Wiring:
    """Describes how one block is connected to the rest of its model."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    model_inputs: frozenset[str]
    """The reads that are model inputs, which come with the chunk's data and do not travel."""
    needed_later: frozenset[str]
    """The reads that a later block makes too."""
    per_token_reads: frozenset[str]
    """The reads that differ from token to token in decoding."""
    is_last: bool

    @property
    def per_token(self) -> bool:
        """Return whether the block runs again for each token in decoding."""
        return bool(self.per_token_reads) or self.is_last

    def call(self, module: nn.Module, arguments: Sequence[Any]) -> Any:
        """Call the module, and check that it returns its writes and changes no value read later."""
        # In another stage the later reader would miss the change, so the split would matter.
        watched = [
            (name, tensor, tensor._version)
            for name, value in zip(self.reads, arguments, strict=True)
            if name in self.needed_later
            for tensor in tensors_in(value)
            if not tensor.is_inference()
        ]
        result = module(*arguments)
        for name, tensor, version in watched:
            if tensor._version != version:
                raise UserError(
                    f"block {self.name} changes {name!r} in place, but a later block reads it too. "
                    "Use the operation that is not in place there."
                )
        count = len(result) if isinstance(result, tuple | list) else 1
        if len(self.writes) > 1 and count != len(self.writes):
            raise UserError(
                f"block {self.name} writes {', '.join(self.writes)}, but returned {count} "
                f"value(s). Return a tuple of {len(self.writes)}."
            )
        return result

    def run(self, module: nn.Module, values: dict[str, Any], device: str) -> None:
        """Run the block outside the engine, on `values`, and add its writes to them."""
        arguments = map_tensors(lambda t: t.to(device), [values[name] for name in self.reads])
        result = self.call(module, arguments)
        values.update(zip(self.writes, result if self.writes[1:] else [result], strict=True))


def wire_blocks(blocks: Sequence[Block]) -> list[Wiring]:
    """Work out each block's wiring from the names that the blocks read and write."""
    wirings, written, per_token_values = [], set[str](), {"target"}
    for index, block in enumerate(blocks):
        later, reads = blocks[index + 1 :], frozenset(block.reads)
        needed_later = frozenset(name for name in reads - set(block.writes) if is_read(name, later))
        wirings.append(
            Wiring(
                block.name,
                block.reads,
                block.writes,
                reads - written,
                needed_later,
                reads & per_token_values,
                not later,
            )
        )
        written.update(block.writes)
        if wirings[-1].per_token:
            per_token_values.update(block.writes)
        else:
            per_token_values.difference_update(block.writes)
    return wirings


class BlockWrapper(nn.Module):
    """Calls a user's module as a block, so that recomputation repeats its masks and buffers."""

    def __init__(
        self,
        module: nn.Module,
        wiring: Wiring,
        ends: ModelIO,
        statistics: BatchNormStatistics | None = None,
    ) -> None:
        super().__init__()
        self.module, self.wiring, self.ends, self._statistics = module, wiring, ends, statistics
        self._always_eval = [part for part in module.modules() if not part.training]

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave in evaluation mode whatever the user put in it."""
        super().train(mode)
        for part in self._always_eval:
            part.training = False
        return self

    def forward(self, context: Context, *values: Any) -> Any:
        """Run the module on the model's inputs and on the values that earlier blocks wrote."""
        wiring, modules, incoming = self.wiring, list(self.module.modules()), iter(values)
        arguments = [
            map_tensors(Tensor.clone, self.ends.input(context.data, name))
            if name in wiring.model_inputs
            else map_tensors(_clone_if_input, next(incoming))
            for name in wiring.reads
        ]
        with ExitStack() as stack:
            if context.recomputing and torch.is_grad_enabled():
                refuse_unrepeatable(modules, wiring.name)
            if context.recomputing:
                stack.enter_context(scratch_buffers(modules))
            elif self._statistics:
                stack.enter_context(self._statistics.deferred(modules))
            if self.training and may_be_random(modules):
                stack.enter_context(seeded_operators(context))
            result = wiring.call(self.module, arguments)
        return self.ends.finish(context.data, result) if wiring.is_last else result


def _clone_if_input(tensor: Tensor) -> Tensor:
    """Clone a stage's input, so that the module may change it in place.

    The inputs are leaves, and a recomputation needs them as they were.
    """
    may_be_input = tensor.is_leaf and (tensor.requires_grad or not is_differentiable(tensor))
    return tensor.clone() if may_be_input else tensor


def wrap_blocks(
    blocks: Sequence[Block], ends: ModelIO, wrapper: type[BlockWrapper] = BlockWrapper
) -> list[Block]:
    """Return the blocks as lanes run them: wrapped, tied, and without reads of model inputs."""
    return [
        block._replace(
            module=partial(_build_wrapper, wrapper, block, wiring, ends),
            reads=tuple(name for name in block.reads if name not in wiring.model_inputs),
            writes=ends.results if wiring.is_last else block.writes,
            shares={f"module.{path}": tie for path, tie in shares.items()},
            per_token=wiring.per_token,
        )
        for block, wiring, shares in zip(
            blocks, wire_blocks(blocks), _find_ties(blocks), strict=True
        )
    ]


def _build_wrapper(
    wrapper: type[BlockWrapper], block: Block, wiring: Wiring, ends: ModelIO
) -> BlockWrapper:
    return wrapper(block.build(), wiring, ends)


def _find_ties(blocks: Sequence[Block]) -> Iterable[Mapping[str, str]]:
    """Yield each block's ties: those declared, and those of modules that hold one Parameter."""
    parameters: list[dict[str, nn.Parameter]] = [
        dict(block.module.named_parameters(remove_duplicate=False))
        if isinstance(block.module, nn.Module)
        else {}
        for block in blocks
    ]
    users = Counter(weight for weights in parameters for weight in set(weights.values()))
    names = {
        weights[path]: tie
        for block, weights in zip(blocks, parameters, strict=True)
        for path, tie in block.shares.items()
        if path in weights
    }
    for block, weights in zip(blocks, parameters, strict=True):
        yield block.shares | {
            path: names.setdefault(weight, f"{block.name}.{path}")
            for path, weight in weights.items()
            if users[weight] > 1 or weight in names
        }
