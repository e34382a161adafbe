"""A model whose stages do whatever a chunk tells them. Worker processes import this file."""

import os
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block
from pipetrain.runtime.job import Chunk
from tests.tiny import job_of


@dataclass
class Order:
    stage: int
    action: Any

    def to(self, device, non_blocking):
        return self


class PinnedOrder(Order):
    """Has stage 0 add 100 plus the number of the GPU that was current when this was pinned."""

    def __init__(self):
        super().__init__(0, int)

    def pin_memory(self):
        self.action = partial(int, 100 + torch.cuda.current_device())


class Puppet(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.stage, self.weight = stage, nn.Parameter(torch.ones(()))

    def forward(self, context, x=0.0):
        """Add the number that the ordered action returns, if it is for this stage."""
        number = context.data.action() if context.data.stage == self.stage else None
        return x + self.weight.double() * (number or 0)


def one_scalar(order):
    return [()]


def puppet_blocks(count):
    return [
        Block(partial(Puppet, i), reads="x" if i else (), name=f"puppet{i}", shapes=one_scalar)
        for i in range(count)
    ]


def puppet_job(*places, **options):
    return job_of(partial(puppet_blocks, len(places)), [1] * len(places), places, **options)


def ask(engine, stage, action, chunks=1):
    """Have one stage call `action` for each chunk, and return the sum of its results."""
    return engine.accumulate([[Chunk(Order(stage, action))] * chunks]).results["x"]


def pid_of(engine, stage):
    return int(ask(engine, stage, os.getpid))


def nap(seconds):
    return partial(time.sleep, seconds)


def the_faulty_line():
    raise ZeroDivisionError("usér 数据")


def exhaust_memory():
    torch.empty(1 << 55)


def refuse():
    raise UserError("no such model")
