"""Tries torch's pipelining on a toy model before a run relies on its private hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipetrain.backends.failures import is_communication_error
from pipetrain.backends.native.relay import Borders, Relay
from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan, make_plan
from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.context import Context
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.lane import Lane, Round

if TYPE_CHECKING:
    from pipetrain.backends.native.torch_schedule import Transport

_LENGTHS = (2, 3, 1)  # The chunks' lengths differ, since torch's own stage would keep the first.


def check_hooks() -> None:
    """Refuse a torch that lacks a private hook that we need. This runs before data is read."""
    with _refuse_changed_torch():
        from pipetrain.backends.native.torch_schedule import missing_hooks

        if missing := missing_hooks():
            raise AttributeError(f"no {', '.join(missing)}")


def run_self_test(like: Plan, lane: int, transport: "Transport", style: str) -> None:
    """Train and evaluate a toy model, placed as the plan `like` is, and check the results."""
    from pipetrain.backends.native.torch_schedule import TorchSchedule

    stages = len(like.stages)
    blocks = [
        Block(partial(_Scale, n == stages - 1), reads="x" if n else (), name=str(n), shapes=_shapes)
        for n in range(stages)
    ]
    plan = make_plan(blocks, [1] * stages, [like.places[n] for n in like.lane_of])
    modules = {str(n): blocks[n].build().to(plan.places[lane].device) for n in plan.stages_on(lane)}
    toy_lane = Lane(plan, lane, blocks, modules, transport.link)
    relays = [Relay(toy_lane, index) for index in toy_lane.stages]
    transport = replace(transport, borders=Borders(plan, blocks), dtypes={})
    chunks = [Chunk(torch.ones(length)) for length in _LENGTHS]
    with _refuse_changed_torch():
        for our_style, torch_style in ((style, style), (FORWARD_ONLY, "gpipe")):
            round = Round(make_schedule(plan, len(chunks), our_style)[lane], chunks, Context())
            order = make_schedule(plan, len(chunks), torch_style)
            TorchSchedule(relays, transport, order, len(chunks)).run(round)
            sums = [result["x"].item() for result in round.results]
            gradients = {module.weight.grad.item() for module in modules.values()}
            expected = list(_LENGTHS) if lane == plan.lane_of[-1] else []
            if (sums, gradients) != (expected, {sum(_LENGTHS)}):
                raise ValueError(f"a trial gave the sums {sums} and the gradients {gradients}")


class _Scale(nn.Module):
    """The toy model's block, which multiplies by one weight."""

    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.weight, self._is_last = nn.Parameter(torch.ones(())), is_last

    def forward(self, context: Context, x: Tensor | None = None) -> Tensor:
        x = self.weight * (context.data if x is None else x)
        return x.sum() if self._is_last else x


def _shapes(data: Any) -> list[tuple[int, ...]]:
    """Declare that a toy block writes one tensor of its data's shape."""
    return [tuple(data.shape)]


@contextmanager
def _refuse_changed_torch() -> Iterator[None]:
    """Turn any error but one of communication into advice to use another torch or backend."""
    try:
        yield
    except Exception as error:
        if is_communication_error(error):
            raise
        raise UserError(
            "the native backend relies on private parts of torch.distributed.pipelining, and in "
            f"torch {torch.__version__} they have changed ({error!r}).\n  Install a torch that "
            "docs/contributing.md lists as tested, or use --pipeline-backend streams on one host."
        ) from error
