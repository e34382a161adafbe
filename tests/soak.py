"""Kills runs at random moments, and checks that each still ends as the unbroken run does.

python -m tests.soak --kills 50
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

import psutil
import torch

from pipetrain.files import SCRATCH_PREFIX
from tests.backends.runs import Running, wait_for
from tests.command import COMMAND, in_process, pipetrain
from tests.toy import TOY, history, tensors, write_toy

BACKENDS = ("streams", "native", "rpc")
MOMENTS = ("saving", "training", "saving", "training", "starting")
FLAGS = [
    *(*TOY, "--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 10, "--eval-bleu", "--beam", 2),
    *("--save-interval-updates", 4, "--keep-interval-updates", 2, "--keep-last-epochs", 2),
]


def soak(folder, backends, moments, rng):
    """One run, killed once for each moment. Returns how many kills fell inside a save."""
    data, run, unbroken = write_toy(folder / "data"), folder / "run", folder / "unbroken"
    inside = 0
    for backend, moment in zip(backends, moments, strict=True):
        arguments = ["train", data, *FLAGS, "--save-dir", run, "--pipeline-backend", backend]
        kill_once(arguments, run, moment, rng)
        inside += is_saving(run) and moment != "starting"

    limit = ["--max-update", updates_logged(run) + 5]
    pipetrain(*arguments, *limit)
    in_process("train", data, *FLAGS, "--save-dir", unbroken, *limit)
    names = [sorted(path.stem for path in each.glob("*.safetensors")) for each in (run, unbroken)]
    assert names[0] == names[1]
    for name in names[0]:
        torch.testing.assert_close(tensors(run, name), tensors(unbroken, name), rtol=0, atol=0)
    assert history(run) == history(unbroken)
    assert not is_saving(run)
    return inside


def kill_once(arguments, folder, moment, rng):
    """Kills one of the command's processes, or all of them as a power cut would."""
    environment = {**os.environ, "TMPDIR": str(folder.parent)}
    run = Running([*COMMAND, *arguments], folder.parent / "log", env=environment)

    def wait_until(condition, pause):
        wait_for(lambda: condition() or run.process.poll() is not None, pause=pause)
        assert run.process.poll() is None, run.shown

    try:
        if moment == "starting":
            time.sleep(rng.uniform(0, 6))
        else:
            wanted = updates_logged(folder) + rng.randint(1, 8)
            wait_until(lambda: updates_logged(folder) >= wanted, 0.02)
            time.sleep(rng.uniform(0, 0.05))
        victims = [run.process, *run.workers()]
        if moment == "saving":
            wait_until(lambda: is_saving(folder), 0.0002)
        elif rng.random() < 0.7:
            victims = [rng.choice(victims)]
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        assert run.status() != 0, run.shown
        run.assert_all_ended()
    finally:
        run.kill_all()


def is_saving(run):
    with contextlib.suppress(FileNotFoundError):
        return any(run.glob(f"{SCRATCH_PREFIX}*/*/*.safetensors"))
    return False


def updates_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b'"train_inner"') if path.exists() else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    for index, backend in enumerate(BACKENDS):
        moments = rng.choices(MOMENTS, k=len(range(index, args.kills, len(BACKENDS))))
        with tempfile.TemporaryDirectory() as folder:
            inside = soak(Path(folder), [backend] * len(moments), moments, rng)
        print(
            f"{backend}: {len(moments)} kills, {inside} of them inside a save; "
            "checkpoints and metrics equal the unbroken run's",
            flush=True,
        )


if __name__ == "__main__":
    main()
