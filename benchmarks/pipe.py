"""Trains one nn.Sequential with pipetrain.Pipeline, torchgpipe and fairscale's Pipe, in turns.

    python benchmarks/pipe.py FOLDER [--model transformer resnet] [--devices cuda:0,cuda:1]

FOLDER is the environment that peer/install.sh made. Every tool has a process of its own on the
same cores, with the same weights, batch, balance, chunks and optimiser, and only one works at a
time. The unsplit model, which takes the batch whole, is there for scale.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

TOOLS = ("pipetrain", "torchgpipe", "fairscale", "unsplit")
PEERS = ("torchgpipe", "fairscale")
ROWS, CLASSES = 128, 10


def transformer():
    import torch
    from torch import nn

    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 256, CLASSES))
    return nn.Sequential(nn.Embedding(1000, 256), *layers, head), torch.randint(1000, (ROWS, 16))


def resnet():
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    def convolution(before=64):
        return nn.Conv2d(before, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)

    blocks = [Residual(*convolution(), nn.ReLU(), *convolution()) for _ in range(4)]
    stem = nn.Sequential(*convolution(3), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))
    return nn.Sequential(stem, *blocks, head), torch.randn(ROWS, 3, 16, 16)


def mlp():
    import torch
    from torch import nn

    layers = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8)]
    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 512, CLASSES))
    return nn.Sequential(nn.Identity(), *layers, head), torch.randn(ROWS, 32, 512)


MODELS = {build.__name__: build for build in (transformer, resnet, mlp)}


def make_step(tool: str, name: str, recompute: str, chunks: int, devices: list[str]):
    """The wrapped model, and a function that makes one update and returns its loss."""
    import torch
    from torch.nn import functional as F

    torch.manual_seed(0)
    model, x = MODELS[name]()
    x, y = x.to(devices[0]), torch.randint(CLASSES, (ROWS,)).to(devices[-1])
    balance = [len(part) for part in torch.arange(len(model)).tensor_split(len(devices))]
    split = {"balance": balance, "devices": devices, "chunks": chunks}
    if tool == "pipetrain":
        from pipetrain import Pipeline

        model = Pipeline(model, **split, recompute=recompute)
    elif tool == "unsplit":
        model, y = model.to(devices[0]), y.to(devices[0])
    else:
        if tool == "torchgpipe":
            from torchgpipe import GPipe as Pipe
        else:
            from fairscale.nn import Pipe
        # Deferred batch norm would cost them another pass; Pipeline always defers.
        model = Pipe(model, **split, checkpoint=recompute)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> float:
        optimizer.zero_grad()
        if tool == "pipetrain":
            loss = model.train_step(x, y, F.cross_entropy)
        else:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
        optimizer.step()
        return loss.item()

    return model, step


def serve(tool: str) -> None:
    """Answers a setting with the loss after two updates, and a duration with rows a second."""
    warnings.simplefilter("ignore")
    for order in map(json.loads, sys.stdin):
        if isinstance(order, list):
            model, step = make_step(tool, *order)
            model.eval()  # Without dropout or batch statistics, all tools must agree.
            step()
            answer = step()
            model.train()
            step()
        else:
            steps, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < order:
                step()
                steps += 1
            answer = steps * ROWS / elapsed
        print(answer, flush=True)
    os._exit(0)  # The peers' worker threads abort the interpreter as it shuts down.


def ask(process: subprocess.Popen, order: object) -> float:
    print(json.dumps(order), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        sys.exit(f"error: {process.args[-1]} failed")
    return float(answer)


def compare(processes: dict, setting: list, rounds: int, seconds: float) -> None:
    losses = {tool: ask(process, setting) for tool, process in processes.items()}
    if max(losses.values()) - min(losses.values()) > 1e-3 * losses["unsplit"]:
        sys.exit(f"error: the tools do not compute the same loss: {losses}")
    speeds = {tool: [] for tool in TOOLS}
    for turn in range(rounds):
        for tool in TOOLS[::-1] if turn % 2 else TOOLS:
            speeds[tool].append(ask(processes[tool], seconds))
    print("\n{}, recompute {}, {} chunks".format(*setting))
    print(f"  {'':<10}  {'rows/s':>8}  {'lowest':>8}  {'highest':>8}  pipetrain's ratio")
    for tool, found in speeds.items():
        median = statistics.median(found)
        ratio = statistics.median(speeds["pipetrain"]) / median
        print(f"  {tool:<10}  {median:8.1f}  {min(found):8.1f}  {max(found):8.1f}  {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--recompute",
        nargs="+",
        choices=["never", "except_last", "always"],
        default=["never", "except_last"],
        help="never is Pipeline's default, and except_last the others'",
    )
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--devices", default="cpu:0,cpu:1", help="one for each stage")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each tool in a round")
    args = parser.parse_args()
    peer = args.folder / "bin/python"
    if not peer.exists():
        parser.error(f"{peer} does not exist. Run benchmarks/peer/install.sh {args.folder}")

    with ExitStack() as stack:
        processes = {}
        for tool in TOOLS:
            command = [peer if tool in PEERS else sys.executable, __file__, "--serve", tool]
            processes[tool] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        print(f"{args.devices}; {os.cpu_count()} cores; medians of {args.rounds} rounds")
        for name in args.model:
            for recompute in args.recompute:
                setting = [name, recompute, args.chunks, args.devices.split(",")]
                compare(processes, setting, args.rounds, args.seconds)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
