"""Block costs without a single real weight: memory from shapes, and time from arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost
from pipetrain.profiling.bench import Bench
from pipetrain.profiling.block_costs import BlockTrial, measure_each_kind
from pipetrain.runtime.context import Context
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.runtime.stage import Values


def estimate_blocks(
    blocks: Sequence[Block],
    chunk: Chunk,
    bench: Bench,
    optimizer: Optimizer,
    dtype: torch.dtype | None,
    deferring: bool,
) -> list[BlockCost]:
    """Estimate each block's cost on the meta device, where tensors have sizes and no contents."""
    context = Context(chunk.data.to("meta"), dtype=dtype)
    # Most CPUs only emulate 16 bits, and a plan that is made on one is seldom meant for it.
    speed = _multiplications_a_second(bench, dtype if bench.place.kind == "cuda" else None)

    def estimate(block: Block, flows: Sequence[Values]) -> tuple[BlockCost, list[Values]]:
        with torch.device("meta"):
            trial = BlockTrial(block, block.build(), "meta", deferring)
        written = trial.warm_up([context], flows)
        cost = trial.sizes(context, flows[0], written[0], optimizer)
        assert block.shapes, "a family with an outline gives each block's shapes"
        forward = block.cost * block.shapes(chunk.data)[0][0] / speed
        # A backward pass has one product for the input, and one for a weight that is trained.
        resident = cost.resident + sum(size for size, _ in cost.tied.values())
        trained = cost.trained + sum(size for _, size in cost.tied.values())
        for_weights = forward if 8 * trained > resident else 0.0
        later = for_weights if cost.deferred else 0.0
        cost = replace(cost, backward=forward + for_weights - later, weights=later)
        return replace(cost, forward=forward, inference=forward), written

    return measure_each_kind(blocks, 1, estimate)


@cache
def _multiplications_a_second(bench: Bench, dtype: torch.dtype | None) -> float:
    """Measure the speed of a large matrix product, in multiply-adds a second."""
    size = 4096 if bench.place.kind == "cuda" else 512
    matrix = torch.ones(size, size, dtype=dtype, device=bench.place.device)

    def multiply() -> Iterator[None]:
        _ = matrix @ matrix
        yield

    return size**3 / bench.time([multiply])[0][0]
