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
from pipetrain.planning.placement import parse_place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.engine import Chunk, Job


@dataclass
class Order:
    stage: int
    action: Any

    def to(self, device, non_blocking):
        return self


class Puppet(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.stage, self.weight = stage, nn.Parameter(torch.ones(()))

    def forward(self, context, x=0.0):
        """Passes on the number that the ordered action returns."""
        found = context.data.action() if context.data.stage == self.stage else None
        return x + self.weight.double() * (found or 0)


def one_scalar(order):
    return [()]


def puppet_blocks(count):
    return [
        Block(f"puppet{i}", partial(Puppet, i), ("x",) if i else (), ("x",), shapes=one_scalar)
        for i in range(count)
    ]


def puppet_job(*places, **options):
    make_blocks = partial(puppet_blocks, len(places))
    plan = make_plan(make_blocks(), [1] * len(places), [parse_place(p) for p in places])
    return Job(make_blocks, plan, **options)


def ask(engine, stage, action, chunks=1):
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
