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
from pipetrain.backends.native.relay import Borders, Relay, Relayed, Written
from pipetrain.planning.schedule import Kind, Schedule
from pipetrain.runtime.lane import Round

# It would print the whole schedule before every error, in every rank.
logging.getLogger("torch.distributed.pipelining.schedules").disabled = True

_LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B"}
_LETTERS_WHEN_DEFERRING = {Kind.FORWARD: "F", Kind.BACKWARD: "I", Kind.WEIGHTS: "W"}


@dataclass(frozen=True)
class Transport:
    """What joins the lanes of one replica."""

    group: Any
    device: torch.device
    """Where tensors must be to travel."""
    borders: Borders
    link: RankLink
    dtypes: dict[tuple[int, bool], dict[Written, torch.dtype]] = field(default_factory=dict)
    """Of what leaves a stage, in training or not. Its first chunk tells them over the link."""


class TorchSchedule:
    """This rank's part of one schedule, for a fixed number of chunks of any shape."""

    def __init__(
        self, relays: Sequence[Relay], transport: Transport, order: Schedule, chunks: int
    ) -> None:
        self._stages = [_Stage(relay, transport) for relay in relays]
        self._schedule = _PipelineScheduleRuntime(self._stages, chunks, scale_grads=False)
        deferring = any(action.kind is Kind.WEIGHTS for action in order[0])
        letters = _LETTERS_WHEN_DEFERRING if deferring else _LETTERS
        with tempfile.NamedTemporaryFile("w", newline="") as file:
            csv.writer(file).writerows(
                [f"{stage}{letters[kind]}{chunk}" for kind, stage, chunk in lane if kind in letters]
                for lane in order
            )
            file.flush()
            self._schedule._load_csv(file.name)

    def run(self, round: Round) -> None:
        for stage in self._stages:
            stage.round = round
        self._schedule.step(return_outputs=False)
        for stage in self._stages:
            del stage.round


class _Stage(PipelineStage):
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
        self._waiting: dict[tuple[Kind, int], Relayed] = {}

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> Relayed:  # type: ignore[override]
        device = self._relay.stage.place.device
        values = self._waiting.pop((Kind.FORWARD, chunk), {})
        if self._is_remote(-1):
            values = {key: tensor.to(device) for key, tensor in values.items()}
        values = self._relay.forward(self.round, chunk, values)
        if self._is_remote(+1):
            self._waiting[Kind.FORWARD, chunk] = values
        return values

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self._trains(chunk):
            device = self._relay.stage.place.device
            values = self._waiting.pop((Kind.BACKWARD, chunk), {})
            if self._is_remote(+1):
                values = {key: [tensor.to(device)] for key, tensor in values.items()}
            values = self._relay.backward(self.round, chunk, values)
            if not self.is_first:
                self._waiting[Kind.BACKWARD, chunk] = values

    def backward_weight_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self._relay.lane.local_pass(Kind.WEIGHTS, self._relay.stage, chunk)

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        border, dtypes = self._border(chunk, -1), self._transport.dtypes
        if border not in dtypes:
            dtypes[border] = self._transport.link.receive(self._lane_of[self.stage_index - 1])
        return self._receive(Kind.FORWARD, chunk, self._relay.behind, -1)

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        if not self._trains(chunk):
            return []
        return self._receive(
            Kind.BACKWARD, chunk, [v for v in self._relay.ahead if v.has_gradient], +1
        )

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        values = self._waiting.pop((Kind.FORWARD, chunk))
        border, dtypes = self._border(chunk, +1), self._transport.dtypes
        for value, tensor in values.items():
            dtype = dtypes.get(border, {}).get(value)
            self._transport.borders.check(value, self.round.chunks[chunk].data, tensor, dtype)
        if border not in dtypes:
            dtypes[border] = {value: tensor.dtype for value, tensor in values.items()}
            self._transport.link.send(self._lane_of[self.stage_index + 1], dtypes[border])
        return [self._send(t.to(dtypes[border][value]), +1) for value, t in values.items()]

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return [
            self._send(self._buffer(value, chunk, -1).zero_() if gradient is None else gradient, -1)
            for value, (gradient,) in self._waiting.pop((Kind.BACKWARD, chunk), {}).items()
        ]

    def set_local_fwd_input(self, values: Any, chunk: int) -> None:
        self._waiting[Kind.FORWARD, chunk] = values

    def get_local_bwd_output(self, chunk: int) -> Relayed | None:
        return self._waiting.pop((Kind.BACKWARD, chunk), None)

    def set_local_bwd_input(self, values: Any, chunk: int) -> None:
        if values is not None:
            self._waiting[Kind.BACKWARD, chunk] = values

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """The group is connected already, and torch 2.11 would have a rank greet itself."""
        return []

    def _trains(self, chunk: int) -> bool:
        """torch takes no schedule without backward passes, so in evaluation they are empty."""
        return self.round.has(Kind.BACKWARD, self._relay.stage, chunk)

    def _is_remote(self, side: int) -> bool:
        other = self.stage_index + side
        return 0 <= other < self.num_stages and self._lane_of[other] != self.group_rank

    def _border(self, chunk: int, side: int) -> tuple[int, bool]:
        return self.stage_index + min(side, 0), self._trains(chunk)

    def _buffer(self, value: Written, chunk: int, side: int) -> Tensor:
        transport = self._transport
        shape = transport.borders.shape(value, self.round.chunks[chunk].data)
        dtype = transport.dtypes[self._border(chunk, side)][value]
        return torch.empty(shape, dtype=dtype, device=transport.device)

    def _receive(
        self, kind: Kind, chunk: int, values: Sequence[Written], side: int
    ) -> list[dist.P2POp]:
        buffers = self._waiting[kind, chunk] = {v: self._buffer(v, chunk, side) for v in values}
        return [self._move(dist.irecv, tensor, side) for tensor in buffers.values()]

    def _send(self, tensor: Tensor, side: int) -> dist.P2POp:
        return self._move(dist.isend, tensor.to(self._transport.device).contiguous(), side)

    def _move(self, operation: Callable, tensor: Tensor, side: int) -> dist.P2POp:
        peer = self._lane_of[self.stage_index + side]
        return dist.P2POp(operation, tensor, group=self._transport.group, group_peer=peer)


def missing_hooks() -> list[str]:
    """torch would pass over a method of our stage that it has renamed, and run its own."""
    replaced = [name for name in vars(_Stage) if name[0] != "_"]
    needed = {PipelineStage: replaced, _PipelineScheduleRuntime: ["_load_csv", "step"]}
    return [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names
        if not hasattr(owner, name)
    ]
