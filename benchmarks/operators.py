"""Counts what one update asks of the host: operators to launch, and reads that wait for a device.

    python benchmarks/operators.py DATA

It runs on the CPU with the fused kernels turned off. Dropout still takes other operators than on a
GPU, so the counts are a guide to a GPU's launches and not a measure of them.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import closing

import cases
from peer import plain
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.data.opening import open_corpus
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.operators import table
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.optimizer import OptimizerStep

READS = {"item", "tolist", "nonzero", "__bool__", "__float__", "__int__"}


def count(update: Callable[[], object]) -> Counter:
    """Of the second update, since the first also makes Adam's state."""
    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            free = func.is_view or any(word in func.name() for word in ("empty", "unsafe_view"))
            counts["operators"] += not free
            return func(*args, **(kwargs or {}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["reads"] += func.__name__ in READS
            return func(*args, **(kwargs or {}))

    update()
    with Operators(), Reads():
        update()
    return counts


def count_ours(config, chunks: int) -> Counter:
    corpus = open_corpus(config.data, ["train"], None)
    task = Task(config, corpus.tokenizer)
    loader = Loader(corpus.splits["train"], task, training=True)
    blocks, groups = task.blocks(), loader.epoch(1, 0, 1, chunks)

    def update():
        engine.workers[0].accumulate([[Chunk(pairs) for pairs in next(groups)[0]]], 1.0)
        engine.workers[0].step(OptimizerStep(1, 1e-4, 1.0))

    job = task.job(make_plan(blocks, [len(blocks)], [Place("cpu", 0)]), will_load=False)
    with closing(groups), closing(StreamsEngine(job)) as engine:
        return count(update)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", metavar="DATA")
    flags = [parser.parse_args().data, *cases.FLAGS["iwslt"], "--cpu", "--max-update", 2]
    flags += ["--max-tokens", 256]  # The loss then takes one part, as it does on a GPU.
    _, config = parse_arguments(COMMANDS["train"], lambda parser: None, list(map(str, flags)))
    table.KERNEL_DTYPES.clear()
    baseline = plain.updates(config)
    rows = {"nn.Transformer": count(lambda: next(baseline))}
    rows |= {f"pipetrain, {chunks} chunk(s)": count_ours(config, chunks) for chunks in (1, 4)}
    print("| Loop | Operators | Reads by the host |\n| --- | --- | --- |")
    for name, counts in rows.items():
        print(f"| {name} | {counts['operators']:,} | {counts['reads']} |")


if __name__ == "__main__":
    main()
