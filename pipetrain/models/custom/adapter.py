"""Runs an ordinary module as a block of the engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipetrain.errors import UserError
from pipetrain.models.custom.buffers import Statistics, scratch_buffers
from pipetrain.models.custom.randomness import may_draw, refuse_unrepeatable, seeded_by
from pipetrain.models.custom.wiring import is_read
from pipetrain.planning.blocks import Block
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import is_differentiable, map_tensors, tensors_in


@dataclass(frozen=True)
class Ends:
    """How a model meets a chunk's data."""

    input: Callable[[Any, str], Any]
    """The model's input of that name."""
    finish: Callable[[Any, Any], Any]
    """The results, from what the last block's module returned."""
    results: tuple[str, ...]


@dataclass(frozen=True)
class Wiring:
    """A block in its model."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    fed: frozenset[str]
    """Reads that are the model's inputs. They come with the chunk's data, and do not travel."""
    needed_later: frozenset[str]
    """Reads that a later block makes too."""
    changing: frozenset[str]
    """Reads that differ from token to token in decoding."""
    is_last: bool

    @property
    def per_token(self) -> bool:
        return bool(self.changing) or self.is_last

    def call(self, module: nn.Module, arguments: Sequence[Any]) -> Any:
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
        """Outside the engine, in this thread."""
        arguments = map_tensors(lambda t: t.to(device), [values[name] for name in self.reads])
        result = self.call(module, arguments)
        values.update(zip(self.writes, result if self.writes[1:] else [result], strict=True))


def wire(blocks: Sequence[Block]) -> list[Wiring]:
    wirings, written, changing = [], set[str](), {"target"}
    for index, block in enumerate(blocks):
        later, reads = blocks[index + 1 :], frozenset(block.reads)
        again = frozenset(name for name in reads - set(block.writes) if is_read(name, later))
        wirings.append(
            Wiring(
                block.name,
                block.reads,
                block.writes,
                reads - written,
                again,
                reads & changing,
                not later,
            )
        )
        written.update(block.writes)
        (changing.update if wirings[-1].per_token else changing.difference_update)(block.writes)
    return wirings


class Adapter(nn.Module):
    def __init__(
        self, module: nn.Module, wiring: Wiring, ends: Ends, statistics: Statistics | None = None
    ) -> None:
        super().__init__()
        self.module, self.wiring, self.ends, self._statistics = module, wiring, ends, statistics
        self._frozen = [part for part in module.modules() if not part.training]

    def train(self, mode: bool = True) -> Self:
        """What the user put in evaluation mode stays in it."""
        super().train(mode)
        for part in self._frozen:
            part.training = False
        return self

    def forward(self, context: Context, *carried: Any) -> Any:
        wiring, modules, travelled = self.wiring, list(self.module.modules()), iter(carried)
        arguments = [
            map_tensors(Tensor.clone, self.ends.input(context.data, name))
            if name in wiring.fed
            else map_tensors(_changeable, next(travelled))
            for name in wiring.reads
        ]
        with ExitStack() as stack:
            if context.recomputing and torch.is_grad_enabled():
                refuse_unrepeatable(modules, wiring.name)
            if context.recomputing:
                stack.enter_context(scratch_buffers(modules))
            elif self._statistics:
                stack.enter_context(self._statistics.deferred(modules))
            if self.training and may_draw(modules):
                stack.enter_context(seeded_by(context))
            result = wiring.call(self.module, arguments)
        return self.ends.finish(context.data, result) if wiring.is_last else result


def _changeable(tensor: Tensor) -> Tensor:
    """A stage's inputs are leaves, and a recomputation needs them as they were."""
    may_be_input = tensor.is_leaf and (tensor.requires_grad or not is_differentiable(tensor))
    return tensor.clone() if may_be_input else tensor


def adapt(blocks: Sequence[Block], ends: Ends, adapter: type[Adapter] = Adapter) -> list[Block]:
    """The blocks as lanes run them."""
    return [
        block._replace(
            module=partial(_build, adapter, block, wiring, ends),
            reads=tuple(name for name in block.reads if name not in wiring.fed),
            writes=ends.results if wiring.is_last else block.writes,
            shares={f"module.{path}": tie for path, tie in shares.items()},
            per_token=wiring.per_token,
        )
        for block, wiring, shares in zip(blocks, wire(blocks), _ties(blocks), strict=True)
    ]


def _build(adapter: type[Adapter], block: Block, wiring: Wiring, ends: Ends) -> Adapter:
    return adapter(block.build(), wiring, ends)


def _ties(blocks: Sequence[Block]) -> Iterable[Mapping[str, str]]:
    """Those that are declared, and those that built modules have by holding one Parameter."""
    owned: list[dict[str, nn.Parameter]] = [
        dict(block.module.named_parameters(remove_duplicate=False))
        if isinstance(block.module, nn.Module)
        else {}
        for block in blocks
    ]
    users = Counter(weight for weights in owned for weight in set(weights.values()))
    names = {
        weights[path]: tie
        for block, weights in zip(blocks, owned, strict=True)
        for path, tie in block.shares.items()
        if path in weights
    }
    for block, weights in zip(blocks, owned, strict=True):
        yield block.shares | {
            path: names.setdefault(weight, f"{block.name}.{path}")
            for path, weight in weights.items()
            if users[weight] > 1 or weight in names
        }
