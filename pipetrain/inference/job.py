"""The job of a model, or an ensemble, that only decodes and scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from pipetrain.models.layers.block import BlockModule
from pipetrain.models.task import Task, ensemble_job
from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.planning.search import decoding_balance
from pipetrain.runtime.job import Job


def inference_job(tasks: Sequence[Task], places: Sequence[Place]) -> Job:
    """Return the job that decodes with these models. A balance counts the first one's blocks."""
    config, blocks = tasks[0].config, tasks[0].blocks()
    balance = config.pipeline.balance
    if not isinstance(balance, list):
        balance = decoding_balance(blocks, places, config.generation.beam)
    if len(tasks) == 1:
        job = tasks[0].job(make_plan(blocks, balance, places), will_load=True)
    else:
        job = ensemble_job(tasks, balance, places)
    if job.dtype is None:
        return job
    return replace(job, make_blocks=partial(_blocks_in, job.dtype, job.make_blocks))


def _blocks_in(dtype: torch.dtype, make_blocks: Callable[[], Sequence[Block]]) -> list[Block]:
    """Return the blocks with their matrices in 16 bits, so that no lane holds them in fp32."""
    return [block._replace(module=partial(_build_in, dtype, block)) for block in make_blocks()]


def _build_in(dtype: torch.dtype, block: Block) -> nn.Module:
    """Build the block's module with its matrices in `dtype`.

    Norms, biases and positions are small, and stay in fp32. So does a user's own module, which may
    need any of its weights that way.
    """
    module = block.build()
    if isinstance(module, BlockModule):
        for path, weight in module.named_parameters():
            if weight.dim() == 2 and path.endswith("weight"):
                weight.data = weight.data.to(dtype)
    return module
