"""Hands our schedule to torch.distributed.pipelining. Every private name of torch's is here.

torch places the sends and receives among the passes, and runs it all. Its own stage fixes every
shape at the first chunk and keeps a buffer for each, so ours gives it the tensors to move instead,
each of its true size and made when its receive is posted.
"""

import csv
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

from pipetrain.backends.native.link import RankLink
from pipetrain.backends.native.relay import Borders, Relay, Relayed, ValueKey
from pipetrain.backends.native.wire import MalformedMessage
from pipetrain.planning.schedule import PassKind, Schedule
from pipetrain.runtime.lane import Round

# torch would print the whole schedule before every error, in every rank.
logging.getLogger("torch.distributed.pipelining.schedules").disabled = True

_LETTERS = {PassKind.FORWARD: "F", PassKind.BACKWARD: "B"}
_LETTERS_WHEN_DEFERRING = {PassKind.FORWARD: "F", PassKind.BACKWARD: "I", PassKind.WEIGHTS: "W"}


@dataclass(frozen=True)
class Transport:
    """What joins the lanes of one replica."""

    group: Any
    device: torch.device
    """Where tensors must be to travel."""
    borders: Borders
    link: RankLink
    dtypes: dict[tuple[int, bool], dict[ValueKey, torch.dtype]] = field(default_factory=dict)
    """The types of a stage's outputs, by (stage, training). The link carries them at first use."""


class TorchSchedule:
    """This rank's part of one schedule, for a fixed number of chunks of any shape."""

    def __init__(
        self, relays: Sequence[Relay], transport: Transport, order: Schedule, chunks: int
    ) -> None:
        self._stages = [_Stage(relay, transport) for relay in relays]
        self._schedule = _PipelineScheduleRuntime(self._stages, chunks, scale_grads=False)
        deferring = any(action.kind is PassKind.WEIGHTS for action in order[0])
        letters = _LETTERS_WHEN_DEFERRING if deferring else _LETTERS
        with tempfile.NamedTemporaryFile("w", newline="") as file:
            csv.writer(file).writerows(
                [f"{stage}{letters[kind]}{chunk}" for kind, stage, chunk in lane if kind in letters]
                for lane in order
            )
            file.flush()
            self._schedule._load_csv(file.name)

    def run(self, round: Round) -> None:
        """Have torch run this rank's passes, sends and receives for one round."""
        for stage in self._stages:
            stage.round = round
        self._schedule.step(return_outputs=False)
        for stage in self._stages:
            del stage.round


class _Stage(PipelineStage):
    """Overrides the hooks that torch's schedule calls, so that our Relay does the work.

    `side` is -1 for the stage before this one, and +1 for the stage after it.
    """

    round: Round

    def __init__(self, relay: Relay, transport: Transport) -> None:
        index, plan = relay.stage.index, relay.lane.plan
        # With these, torch runs no pass of its own to find shapes.
        nothing = (torch.empty(0, device="meta"),)
        super().__init__(
            nn.Module(),
            index,
            len(plan.stages),
            transport.device,
            input_args=nothing,
            output_args=nothing,
            group=transport.group,
        )
        self._relay, self._transport, self._lane_of = relay, transport, plan.lane_of
        self._waiting: dict[tuple[PassKind, int], Relayed] = {}

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> Relayed:  # type: ignore[override]
        device = self._relay.stage.place.device
        values = self._waiting.pop((PassKind.FORWARD, chunk), {})
        if self._is_remote(-1):
            values = {key: tensor.to(device) for key, tensor in values.items()}
        values = self._relay.forward(self.round, chunk, values)
        if self._is_remote(+1):
            self._waiting[PassKind.FORWARD, chunk] = values
        return values

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self._trains(chunk):
            device = self._relay.stage.place.device
            values = self._waiting.pop((PassKind.BACKWARD, chunk), {})
            if self._is_remote(+1):
                values = {key: [tensor.to(device)] for key, tensor in values.items()}
            values = self._relay.backward(self.round, chunk, values)
            if not self.is_first:
                self._waiting[PassKind.BACKWARD, chunk] = values

    def backward_weight_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self._relay.lane.local_pass(PassKind.WEIGHTS, self._relay.stage, chunk)

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        """Allocate a chunk's inputs, and return the operations that receive them."""
        border, dtypes = self._border_key(chunk, -1), self._transport.dtypes
        if border not in dtypes:
            dtypes[border] = self._transport.link.channel.receive(self._peer(-1))
        return self._receive(PassKind.FORWARD, chunk, self._relay.behind, -1)

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        """Allocate a chunk's output gradients, and return the operations that receive them."""
        if not self._trains(chunk):
            return []
        return self._receive(
            PassKind.BACKWARD, chunk, [v for v in self._relay.ahead if v.has_gradient], +1
        )

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        """Check a chunk's outputs, and return the operations that send them."""
        values = self._waiting.pop((PassKind.FORWARD, chunk))
        border, dtypes = self._border_key(chunk, +1), self._transport.dtypes
        for value, tensor in values.items():
            dtype = dtypes.get(border, {}).get(value)
            self._transport.borders.check(value, self.round.chunks[chunk].data, tensor, dtype)
        if border not in dtypes:
            dtypes[border] = {value: tensor.dtype for value, tensor in values.items()}
            self._transport.link.channel.send(self._peer(+1), dtypes[border])
        return [self._send(t.to(dtypes[border][value]), +1) for value, t in values.items()]

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        """Return the operations that send a chunk's input gradients, with zeros for None."""
        return [
            self._send(self._buffer(value, chunk, -1).zero_() if gradient is None else gradient, -1)
            for value, (gradient,) in self._waiting.pop((PassKind.BACKWARD, chunk), {}).items()
        ]

    def set_local_fwd_input(self, values: Any, chunk: int) -> None:
        """Take a chunk's inputs from the stage before, when that is in this rank."""
        self._waiting[PassKind.FORWARD, chunk] = values

    def get_local_bwd_output(self, chunk: int) -> Relayed | None:
        """Give a chunk's input gradients to the stage before, when that is in this rank."""
        return self._waiting.pop((PassKind.BACKWARD, chunk), None)

    def set_local_bwd_input(self, values: Any, chunk: int) -> None:
        """Take a chunk's output gradients from the stage after, when that is in this rank."""
        if values is not None:
            self._waiting[PassKind.BACKWARD, chunk] = values

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """Skip the handshake: the group is connected, and torch 2.11 has a rank greet itself."""
        return []

    def _recv_meta(self, *_: Any, **__: Any) -> Any:
        """Refuse to unpickle shapes, which torch does from 2.12 on if any rank votes for that."""
        raise MalformedMessage("it asks for torch's inference of shapes")

    def _trains(self, chunk: int) -> bool:
        """Return False in evaluation, where torch still demands backward passes, left empty."""
        return self.round.has(PassKind.BACKWARD, self._relay.stage, chunk)

    def _is_remote(self, side: int) -> bool:
        """Return whether the neighbouring stage on this side is in another rank."""
        other = self.stage_index + side
        return 0 <= other < self.num_stages and self._lane_of[other] != self.group_rank

    def _border_key(self, chunk: int, side: int) -> tuple[int, bool]:
        """Return the key in `Transport.dtypes` for the border on this side."""
        return self.stage_index + min(side, 0), self._trains(chunk)

    def _buffer(self, value: ValueKey, chunk: int, side: int) -> Tensor:
        """Allocate a tensor for a value, or its gradient, that crosses the border on this side."""
        transport = self._transport
        shape = transport.borders.shape(value, self.round.chunks[chunk].data)
        dtype = transport.dtypes[self._border_key(chunk, side)][value]
        return torch.empty(shape, dtype=dtype, device=transport.device)

    def _receive(
        self, kind: PassKind, chunk: int, values: Sequence[ValueKey], side: int
    ) -> list[dist.P2POp]:
        """Allocate buffers for the values, and return the operations that fill them."""
        buffers = self._waiting[kind, chunk] = {v: self._buffer(v, chunk, side) for v in values}
        return [self._p2p_op(dist.irecv, tensor, side) for tensor in buffers.values()]

    def _send(self, tensor: Tensor, side: int) -> dist.P2POp:
        return self._p2p_op(dist.isend, tensor.to(self._transport.device).contiguous(), side)

    def _p2p_op(self, operation: Callable, tensor: Tensor, side: int) -> dist.P2POp:
        """Describe a send to, or a receive from, the neighbouring stage on this side."""
        return dist.P2POp(
            operation, tensor, group=self._transport.group, group_peer=self._peer(side)
        )

    def _peer(self, side: int) -> int:
        """Return the lane of the neighbouring stage on this side."""
        return self._lane_of[self.stage_index + side]


def missing_hooks() -> list[str]:
    """Return the private names that this torch lacks.

    torch would pass over a method of our stage that it has renamed, and run its own.
    """
    replaced = [name for name in vars(_Stage) if name[0] != "_"]
    needed = {PipelineStage: replaced, _PipelineScheduleRuntime: ["_load_csv", "step"]}
    return [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names
        if not hasattr(owner, name)
    ]
