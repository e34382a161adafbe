"""How well `pipetrain plan` predicts and chooses on two CPU lanes, and how long a large plan takes.

    python benchmarks/planner.py --workdir /tmp/pipetrain-benchmarks [--from MULTI30K_FOLDER]

Speed is that of `pipetrain train` with the flags that `pipetrain plan` gave. Memory is each lane's
tensors in real updates on the largest batch. The rivals of the chosen split are not all splits:
they are the even one, each border moved by a block, half and twice the chunks, and the planner's
best with the other number of stages. They take turns on the same batches, so that a change in the
machine's speed falls on all alike.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import measure
import psutil

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.checkpoints.progress import Progress
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.data.opening import open_corpus
from pipetrain.loading.batches import Loader
from pipetrain.loading.models import open_model
from pipetrain.models.task import Task
from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost, MemoryLimit, Workload, format_bytes
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import format_list, make_plan
from pipetrain.planning.search import SearchGoal, best_balance, best_split
from pipetrain.runtime.cores import set_thread_count
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.memory import TensorMemory
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.training.base_settings import inherit_from_base_model
from pipetrain.training.dry_run import forecast_from_profile
from pipetrain.training.updater import Updater

SPEED_ERROR, MEMORY_ERROR, BEHIND_THE_BEST = 0.15, 0.20, 0.05
COMMON = (
    "--arch transformer --optimizer adam --max-tokens 1536 --dropout 0.1 "
    "--encoder-embed-dim 128 --encoder-ffn-embed-dim 512"
)
NARROW = f"{COMMON} --decoder-embed-dim 128 --decoder-ffn-embed-dim 512"
WIDE = f"{COMMON} --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024"
T5 = "hf://google-t5/t5-small"
MODELS = {  # The size of a new vocabulary, and the flags.
    "deep-encoder": (4000, f"--encoder-layers 12 --decoder-layers 2 {NARROW}"),
    "large-vocabulary": (
        16000,
        f"--encoder-layers 4 --decoder-layers 4 {NARROW} --share-all-embeddings",
    ),
    "wide-decoder": (4000, f"--encoder-layers 4 --decoder-layers 4 {WIDE}"),
    "small": (4000, f"--encoder-layers 2 --decoder-layers 2 {NARROW} optimization.optimizer=muon"),
    "9+2": (
        4000,
        "--arch transformer_iwslt_de_en --encoder-layers 9 --decoder-layers 2 --max-tokens 1024 "
        "--optimizer adam",
    ),
    "t5": (None, f"-s en -t de --finetune-from-model {T5} --max-tokens 768 --bf16=false"),
}


class Split(NamedTuple):
    balance: tuple[int, ...]
    chunks: int

    @property
    def lanes(self) -> list[int]:
        return [stage % 2 for stage in range(len(self.balance))]

    def flags(self) -> list[str]:
        balance, lanes = format_list(self.balance), format_list(self.lanes)
        return [
            *("--pipeline-balance", balance, "--pipeline-devices", lanes),
            *("--pipeline-chunks", str(self.chunks)),
        ]

    def __str__(self) -> str:
        return f"{format_list(self.balance)} in {self.chunks} chunks"


class Model:
    def __init__(self, flags: Sequence[str]) -> None:
        args, self.config = parse_arguments(COMMANDS["plan"], lambda parser: None, flags)
        tokenizer, self._given = None, args.given
        if name := self.config.checkpoint.finetune_from_model:
            stored = open_model(name, with_weights=False, data=self.config.data)
            self.config, tokenizer = (
                inherit_from_base_model(self.config, args.given, stored.config),
                stored.tokenizer,
            )
        corpus = open_corpus(self.config.data, ["train"], tokenizer)
        self.task = Task(self.config, corpus.tokenizer)
        self.loader = Loader(corpus.splits["train"], self.task, training=True)

    def start(self, split: Split) -> StreamsEngine:
        places = [Place("cpu", lane) for lane in split.lanes]
        plan = make_plan(self.task.blocks(), split.balance, places)
        return StreamsEngine(self.task.job(plan, will_load=False))

    def rivals(self, chosen: Split) -> list[Split]:
        balance, chunks = chosen
        balances = [
            tuple(size + by * ((s == left) - (s == left + 1)) for s, size in enumerate(balance))
            for left in range(len(balance) - 1)
            for by in (-1, 1)
        ]
        self.config.pipeline.chunks = chunks
        work = forecast_from_profile(self.config, self._given).prediction.work
        other = [Place("cpu", stage % 2) for stage in range(3 if len(balance) == 2 else 2)]
        balances.append(tuple(best_balance(work, other, SearchGoal()).plan.balance))
        splits = [Split(rival, chunks) for rival in balances if min(rival)]
        return [*splits, Split(balance, max(1, chunks // 2)), Split(balance, 2 * chunks)]

    def race(self, splits: Sequence[Split], updates: int) -> dict[Split, float]:
        """Target tokens a second, over the same batches, after one more to warm up."""
        seconds, tokens = dict.fromkeys(splits, 0.0), dict.fromkeys(splits, 0)
        with ExitStack() as stack:
            runs = [
                (
                    split,
                    Updater(self.config, stack.enter_context(closing(engine)), Progress()),
                    iter(list(islice(self.loader.epoch(1, 0, 1, split.chunks), updates + 1))),
                )
                for split, engine in [(split, self.start(split)) for split in seconds]
            ]
            for update in range(updates + 1):
                random.Random(update).shuffle(runs)
                for split, updater, groups in runs:
                    start = time.perf_counter()
                    group = next(groups)
                    meter = updater.update(group, self.loader.count(group))
                    if update:
                        seconds[split] += time.perf_counter() - start
                        tokens[split] += meter.tokens
        return {split: tokens[split] / seconds[split] for split in seconds}

    def tensor_bytes(self, split: Split) -> list[int]:
        batch = [Chunk(pairs) for pairs in self.loader.sample()[-1](split.chunks)]

        def peak(lane: int) -> int:
            worker = engine.workers[lane]
            with TensorMemory() as memory:
                for number in (1, 2):  # Adam's moments appear at the end of the first.
                    worker.accumulate([batch], 1.0)
                    worker.step(OptimizerStep(number, 1e-4, 1.0))
            return memory.peak + sum(tensor.nbytes for tensor in worker.weights.tensors.values())

        with closing(self.start(split)) as engine:
            return engine._threads.run(peak)


def judge(what: str, share: float, limit: float) -> bool:
    met = abs(share) <= limit
    print(f"  {what}: {share:+.1%}, {'within' if met else 'MISSES'} {limit:.0%}", flush=True)
    return met


def spent_by_others() -> float:
    """Seconds of all cores that went to other processes or other virtual machines."""
    machine, own = psutil.cpu_times(), psutil.Process().cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(own[:4])


def compare(name: str, flags: list[str], updates: int, rivals: bool) -> list[bool]:
    two_lanes = [*flags, "--pipeline-devices", "0,1"]
    planning = measure.run([*measure.PIPETRAIN, "plan", *two_lanes, "--json"], cores=2)
    plan = json.loads(planning.output.splitlines()[0])
    chosen = Split(tuple(plan["balance"]), plan["chunks"])
    print(f"{name}: chose {chosen}; the command took {planning.seconds:.0f} s")

    predicted = plan["predicted_wps"]
    wps = measure.train(*flags, *chosen.flags(), updates=2 * updates + 2, cores=2).wps(warmup=2)
    met = [
        judge(
            f"{predicted:,.0f} wps predicted, {wps:,.0f} measured", predicted / wps - 1, SPEED_ERROR
        )
    ]

    model = Model(two_lanes)
    for lane, held in zip(plan["lanes"], model.tensor_bytes(chosen), strict=True):
        sizes = f"{format_bytes(lane['peak_bytes'])} predicted, {format_bytes(held)} measured"
        met.append(judge(f"{lane['device']} {sizes}", lane["peak_bytes"] / held - 1, MEMORY_ERROR))

    if not rivals:
        return met
    blocks = sum(chosen.balance)
    even = Split((blocks // 2, blocks - blocks // 2), default_chunks(2))
    speeds = model.race([chosen, even, *model.rivals(chosen)], updates)
    for split in sorted(speeds, key=speeds.__getitem__, reverse=True):
        note = {even: "even", chosen: "chosen"}.get(split, "")
        print(f"    {split!s:<24}{speeds[split]:7,.0f} wps  {note}".rstrip())
    met.append(
        judge("against the best", speeds[chosen] / max(speeds.values()) - 1, BEHIND_THE_BEST)
    )
    print(f"  against the even split: {speeds[chosen] / speeds[even] - 1:+.1%}")
    return met


def time_a_large_plan() -> None:
    """The blocks all differ, which is harder than a real model, and the cap is a tight one."""
    rng, places = random.Random(0), [Place("cpu", lane) for lane in range(16)]
    blocks, costs = [], []
    for index in range(100):
        seconds, kept, resident = (rng.lognormvariate(0, 0.8) * scale for scale in (1, 1e8, 1e9))
        blocks.append(Block(object, reads="x" if index else ())._replace(cost=seconds))
        costs.append(BlockCost(seconds, 2 * seconds, resident=int(resident), kept=int(kept)))
    work = Workload(blocks, dict.fromkeys(places, costs), chunks=default_chunks(len(places)))
    start = time.perf_counter()
    cap = 0.8 * max(best_split(work, places, SearchGoal()).peak_bytes)
    middle = time.perf_counter()
    best_split(work, places, SearchGoal([MemoryLimit(str(p), frozenset([p]), cap) for p in places]))
    print(
        f"searching 100 blocks on 16 lanes in {work.chunks} chunks: {middle - start:.1f} s, "
        f"and {time.perf_counter() - middle:.1f} s under a memory cap"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--from", dest="archive", help="a copy of Multi30k; else it is downloaded")
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--updates", type=int, default=8, help="that are timed for each split")
    parser.add_argument("--rivals", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    print(measure.machine())
    set_thread_count(2)
    met = []
    for name in args.models:
        vocabulary, flags = MODELS[name]
        data = args.workdir / f"multi30k-{vocabulary}"
        if vocabulary is None:
            data = args.archive or parser.error(f"{name} reads raw text, so give --from FOLDER")
        elif not any(data.glob("*.idx")):  # A failed download leaves the folder.
            options = ["--destdir", data, "--vocab-size", vocabulary]
            options += ["--from", args.archive] if args.archive else []
            measure.run([*measure.PIPETRAIN, "prepare", "multi30k", *options])
        start, others = time.perf_counter(), spent_by_others()
        met += compare(name, [str(data), "--cpu", *flags.split()], args.updates, args.rivals)
        load = (spent_by_others() - others) / (time.perf_counter() - start)
        print(f"  other work took {load:.0%} of a core meanwhile")
    time_a_large_plan()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
