"""Hands our schedule to torch.distributed.pipelining. Every private name of torch's is here.

torch places the sends and receives among the passes, and runs it all. Its own stage fixes every
shape at the first chunk and keeps a buffer for each, so ours gives it the tensors to move instead,
each of its true size and made when its receive is posted.
"""

import csv
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

from pipetrain.backends.native.relay import Cargo, Key, Pass, Relay, Shapes
from pipetrain.planning.schedule import Action, Kind, Schedule

# It would print the whole schedule before every error, in every rank.
logging.getLogger("torch.distributed.pipelining.schedules").disabled = True

_LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B"}


@dataclass(frozen=True)
class Wire:
    """What joins the lanes of one replica."""

    group: Any
    device: torch.device
    """Where tensors must be to travel."""
    shapes: Shapes


class Pipeline:
    """This rank's part of one schedule, for a fixed number of chunks of any shape."""

    def __init__(self, relays: Sequence[Relay], wire: Wire, order: Schedule, chunks: int) -> None:
        self._stages = [_Stage(relay, wire) for relay in relays]
        self._schedule = _PipelineScheduleRuntime(self._stages, chunks, scale_grads=False)
        with tempfile.NamedTemporaryFile("w", newline="") as file:
            csv.writer(file).writerows(
                [
                    f"{stage}{_LETTERS[kind]}{chunk}"
                    for kind, stage, chunk in lane
                    if kind in _LETTERS
                ]
                for lane in order
            )
            file.flush()
            self._schedule._load_csv(file.name)

    def run(self, run: Pass) -> None:
        for stage in self._stages:
            stage.run = run
        self._schedule.step(return_outputs=False)
        for stage in self._stages:
            del stage.run


class _Stage(PipelineStage):
    run: Pass

    def __init__(self, relay: Relay, wire: Wire) -> None:
        index, plan = relay.stage.index, relay.lane.plan
        # With these, torch runs no pass of its own to find shapes.
        nothing = (torch.empty(0, device="meta"),)
        super().__init__(
            nn.Module(),
            index,
            len(plan.stages),
            wire.device,
            input_args=nothing,
            output_args=nothing,
            group=wire.group,
        )
        self._relay, self._wire, self._lane_of = relay, wire, plan.lane_of
        self._cargo: dict[tuple[Kind, int], Cargo] = {}

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> Cargo:  # type: ignore[override]
        device = self._relay.stage.place.device
        cargo = self._cargo.pop((Kind.FORWARD, chunk), {})
        if self._is_remote(-1):
            cargo = {key: tensor.to(device) for key, tensor in cargo.items()}
        cargo = self._relay.forward(self.run, chunk, cargo)
        if self._is_remote(+1):
            self._cargo[Kind.FORWARD, chunk] = cargo
        return cargo

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if self._trains(chunk):
            device = self._relay.stage.place.device
            cargo = self._cargo.pop((Kind.BACKWARD, chunk), {})
            if self._is_remote(+1):
                cargo = {key: [tensor.to(device)] for key, tensor in cargo.items()}
            cargo = self._relay.backward(self.run, chunk, cargo)
            if not self.is_first:
                self._cargo[Kind.BACKWARD, chunk] = cargo

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._receive(Kind.FORWARD, chunk, self._relay.behind, -1)

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        if not self._trains(chunk):
            return []
        return self._receive(Kind.BACKWARD, chunk, self._relay.ahead, +1)

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        cargo = self._cargo.pop((Kind.FORWARD, chunk))
        for key, value in cargo.items():
            self._wire.shapes.check(key, self.run.chunks[chunk].data, value)
        return [self._send(tensor, +1) for tensor in cargo.values()]

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return [
            self._send(self._buffer(key, chunk).zero_() if gradient is None else gradient, -1)
            for key, (gradient,) in self._cargo.pop((Kind.BACKWARD, chunk), {}).items()
        ]

    def set_local_fwd_input(self, cargo: Any, chunk: int) -> None:
        self._cargo[Kind.FORWARD, chunk] = cargo

    def get_local_bwd_output(self, chunk: int) -> Cargo | None:
        return self._cargo.pop((Kind.BACKWARD, chunk), None)

    def set_local_bwd_input(self, cargo: Any, chunk: int) -> None:
        if cargo is not None:
            self._cargo[Kind.BACKWARD, chunk] = cargo

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """The group is connected already, and torch 2.11 would have a rank greet itself."""
        return []

    def _trains(self, chunk: int) -> bool:
        """torch takes no schedule without backward passes, so in evaluation they are empty."""
        return Action(Kind.BACKWARD, self.stage_index, chunk) in self.run.actions

    def _is_remote(self, side: int) -> bool:
        other = self.stage_index + side
        return 0 <= other < self.num_stages and self._lane_of[other] != self.group_rank

    def _buffer(self, key: Key, chunk: int) -> Tensor:
        shape = self._wire.shapes.of(key, self.run.chunks[chunk].data)
        return torch.empty(shape, device=self._wire.device)

    def _receive(self, kind: Kind, chunk: int, keys: Sequence[Key], side: int) -> list[dist.P2POp]:
        cargo = self._cargo[kind, chunk] = {key: self._buffer(key, chunk) for key in keys}
        return [self._move(dist.irecv, tensor, side) for tensor in cargo.values()]

    def _send(self, tensor: Tensor, side: int) -> dist.P2POp:
        tensor = tensor.to(self._wire.device, torch.get_default_dtype()).contiguous()
        return self._move(dist.isend, tensor, side)

    def _move(self, operation: Callable, tensor: Tensor, side: int) -> dist.P2POp:
        peer = self._lane_of[self.stage_index + side]
        return dist.P2POp(operation, tensor, group=self._wire.group, group_peer=peer)
