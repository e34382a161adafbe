"""The defaults that spare the host: chunks by tokens, and a process for each GPU."""

import pytest

from pipetrain.backends.selection import place_training
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import parse_arguments
from pipetrain.cli.train import add_arguments
from pipetrain.planning.choice import given_chunks
from pipetrain.planning.placement import Place


def config_of(*flags):
    return parse_arguments(COMMANDS["train"], add_arguments, ["data", *flags])[1]


@pytest.mark.parametrize(
    ("kind", "lanes", "size", "chunks"),
    [
        ("cuda", 4, "--max-tokens 4096", 8),
        ("cuda", 4, "--max-tokens 16384", 16),
        ("cuda", 4, "--max-tokens 500", 4),
        ("cuda", 2, "--batch-size 48", 3),
        ("cuda", 1, "--max-tokens 16384", 1),
        ("cpu", 2, "--max-tokens 4096", 8),
        ("cpu", 2, "--max-tokens 4096 --batch-size 8", 4),
    ],
)
def test_chunks_follow_the_tokens(kind, lanes, size, chunks):
    config = config_of(*size.split(), "--pipeline-balance", ",".join(["4"] * lanes))
    assert given_chunks(config, [Place(kind, lane) for lane in range(lanes)]) == chunks


WIDE = "--arch transformer_vaswani_wmt_en_de_big --max-tokens 16384 --pipeline-chunks 4"


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("--pipeline-devices 0,1", "native"),
        ("--pipeline-balance auto", "native"),
        (f"--pipeline-devices 0,1 {WIDE}", "streams"),
        (f"--pipeline-devices 0,1,2,3 {WIDE} --bf16", "native"),
        ("--pipeline-devices 0,0", "streams"),
        ("--pipeline-devices 0,cpu", "streams"),
        ("--pipeline-devices 0,1 --cpu", "streams"),
        ("--pipeline-devices 0,4 --pipeline-share-devices", "streams"),
        ("--pipeline-devices 0,1 --pipeline-backend streams", "streams"),
        ("--pipeline-devices 0,1 --model-factory mine.py:build", "streams"),
        ("--pipeline-devices a/0,b/1", "rpc"),
    ],
)
def test_auto_takes_a_process_for_each_gpu_that_threads_would_starve(flags, backend, monkeypatch):
    monkeypatch.setattr("pipetrain.backends.selection.usable_gpus", lambda: 4)
    monkeypatch.setattr("pipetrain.backends.selection.check_gpus_usable", lambda advice: None)
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    placement = place_training(config_of(*flags.split()))
    assert placement.backend == backend
    assert placement.needs_launch == ("GPUs busy" in placement.reason) == (backend == "native")
