"""Kills runs at random moments, and checks that each still ends as the unbroken run does.

python -m tests.soak --kills 50 [--models lora replicas]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from pipetrain.cli.main import main as pipetrain
from pipetrain.system.scratch import SCRATCH_PREFIX
from tests.backends.runs import PATIENCE, is_running, wait_for
from tests.toy import TOY, corpora, history, tensors, write_languages, write_toy

BACKENDS = ("streams", "native", "rpc")
MOMENTS = ("saving", "streaming", "training", "streaming", "training", "starting")
OWN_MODELS = {
    "transformer": [],
    "wide": ["--encoder-ffn-embed-dim", 33_000],  # Its tensors are saved in several pieces.
    "replicas": ["--data-parallel", 2],
}
MODELS = (*OWN_MODELS, "pretrained", "lora", "factory", "languages")
FACTORY = f"{Path(__file__).parents[1] / 'recipes/examples/seq2seq.py'}:build"
FLAGS = [
    *("--pipeline-devices", "0,1", "--pipeline-chunks", 2, "--eval-bleu", "--beam", 2),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 10),
    *("--save-interval-updates", 4, "--keep-interval-updates", 2, "--keep-last-epochs", 2),
]


def flags_of(model, folder):
    if model == "factory":
        return [*TOY, *FLAGS, "--model-factory", FACTORY, "--pipeline-balance", "2,3"]
    if model == "languages":
        mixed = [corpora(write_languages(folder)), "--sampling-temperature", 3]
        return [*flags_of("replicas", folder), *mixed, "--keep-best-checkpoints", 2]
    if model in OWN_MODELS:
        return [*TOY, *FLAGS, "--pipeline-balance", "3,3", *OWN_MODELS[model]]
    from tests.pretrained.made_up import save_model

    base = save_model("t5" if model == "lora" else "bart", folder / "base")
    return [
        *("--finetune-from-model", base, "--cpu", "-s", "de", "-t", "en", "--dropout", 0.1),
        *("--lr", 0.003, "--batch-size", 8, "--log-interval", 1, "--max-len-b", 6),
        # The default recipe would derive these from --max-update, which the killed runs lack.
        *("--validate-interval", 1, "--save-interval", 1),
        *(*FLAGS, "--pipeline-balance", "4,5", *["--lora-rank", 2] * (model == "lora")),
    ]


class Command:
    """It is forked from a process that has imported torch, which is most of a short run's cost.

    The ranks and workers that it starts are new processes, as they always are.
    """

    def __init__(self, arguments, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pipetrain.training.run", "torch.utils.tensorboard"])
        self._log = folder / "log"
        arguments = [str(argument) for argument in arguments]
        self.process = context.Process(target=_run, args=(arguments, self._log, dict(os.environ)))
        self.process.start()
        self._main_process, self.seen = psutil.Process(self.process.pid), set()

    @property
    def shown(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen |= {self._main_process, *self._main_process.children(recursive=True)}
        return sorted(self.seen, key=lambda process: process.pid)

    def wait_until(self, condition, pause=0.02):
        wait_for(lambda: condition() or not self.process.is_alive(), pause=pause)
        assert self.process.is_alive(), self.shown

    def status(self):
        self.process.join(PATIENCE)
        assert not self.process.is_alive(), self.shown
        return self.process.exitcode

    def close(self):
        kill(self.processes())
        self.process.join()


def _run(arguments, log, environment):
    os.setsid()
    os.environ.update(environment, TMPDIR=str(log.parent))
    tempfile.tempdir = None
    multiprocessing.set_start_method(None, force=True)  # As in a new process.
    with log.open("wb") as file:
        for number in (1, 2):
            os.dup2(file.fileno(), number)
    sys.exit(pipetrain(arguments))


def soak(folder, model, backends, moments, rng):
    """One run, killed once for each moment. Returns how many kills fell inside a save."""
    import torch

    run, unbroken, inside = folder / "run", folder / "unbroken", 0
    arguments = ["train", write_toy(folder / "data"), *flags_of(model, folder)]
    for backend, moment in zip(backends, moments, strict=True):
        flags = ["--save-dir", run, "--pipeline-backend", backend]
        with contextlib.closing(Command([*arguments, *flags], folder)) as command:
            inside += kill_once(command, run, moment, 0.5 if backend == "streams" else 6, rng)

    limit = ["--max-update", updates_logged(run) + 10]
    for each in (run, unbroken):
        with contextlib.closing(Command([*arguments, "--save-dir", each, *limit], folder)) as last:
            assert last.status() == 0, last.shown
    odd = {path.name for path in run.iterdir()} ^ {path.name for path in unbroken.iterdir()}
    # A kill leaves the lock's file, and before the first save that attempt's records too.
    assert all(re.fullmatch(r"\.lock|(metrics|config)\.\d+\.\w+", name) for name in odd), odd
    for name in (path.stem for path in run.glob("*.safetensors")):
        torch.testing.assert_close(tensors(run, name), tensors(unbroken, name), rtol=0, atol=0)
    for row, expected in itertools.zip_longest(history(run), history(unbroken)):
        assert row == expected, f"the run logged {row}, and the unbroken one {expected}"
    return inside


def kill_once(command, run, moment, start_seconds, rng):
    """Kills one of the command's processes, or all as a power cut would. True if it was saving.

    `saving` is any step of a save; `streaming` is while the lanes send their tensors to the file.
    """
    earlier = partial_checkpoints(run)
    if moment == "starting":
        time.sleep(rng.uniform(0, start_seconds))
    else:
        wanted = updates_logged(run) + rng.randint(1, 4)
        command.wait_until(lambda: updates_logged(run) >= wanted)
        time.sleep(rng.uniform(0, 0.05))
    victims = command.processes()
    if moment != "saving" and rng.random() < 0.7:
        victims = [rng.choice(victims)]
    if moment in ("saving", "streaming"):
        command.wait_until(lambda: partial_checkpoints(run, moment == "streaming"), 0.0002)
    inside = bool(partial_checkpoints(run) - earlier)
    kill(victims)
    assert command.status() != 0, command.shown
    # A rank learns that its launcher is gone only once it has imported torch.
    within = PATIENCE if moment == "starting" else 10
    wait_for(lambda: not any(map(is_running, command.seen)), within)
    return inside


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def partial_checkpoints(run, growing=False):
    """With `growing`, only those that have some bytes and are no copy of a finished one."""
    with contextlib.suppress(FileNotFoundError):
        paths = set(run.glob(f"{SCRATCH_PREFIX}*/*/*.safetensors"))
        return {path for path in paths if not growing or _is_streamed(path)}
    return set()


def _is_streamed(path):
    """The header's checksums are zeros until the last tensor has come."""
    with path.open("rb") as file:
        return b'\\"00000000\\"' in file.read(1 << 16)


def updates_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b'"train_inner"') if path.exists() else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    rng, turns = random.Random(args.seed), itertools.cycle(BACKENDS)
    for index, model in enumerate(args.models):
        moments = rng.choices(MOMENTS, k=len(range(index, args.kills, len(args.models))))
        backends = [
            "native" if model in ("replicas", "languages") else next(turns) for _ in moments
        ]
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PIPETRAIN_CACHE"] = f"{folder}/cache"
            inside = soak(Path(folder), model, backends, moments, rng)
        print(
            f"{model}: {len(moments)} kills {dict(Counter(backends))}, {inside} inside a save, in "
            f"{time.monotonic() - started:.0f} s; checkpoints and metrics equal the unbroken run's",
            flush=True,
        )


if __name__ == "__main__":
    main()
