"""The command line on GPUs, with the demo's synthetic corpus."""

import json

import pytest

from tests.command import metrics, pipetrain
from tests.gpu.layouts import two_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TWO_LANES = ["--pipeline-devices", "0,1", "--pipeline-share-devices"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


def train(folder, run, *flags):
    pipetrain("train", "--config", "demo", "--save-dir", run, *flags, cwd=folder)
    return folder / run


def train_on_gpus(folder, run, *flags):
    run = train(folder, run, *flags, "common.cpu=false")
    assert "cuda:0" in (run / "train.log").read_text()
    return run


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16"])
def test_the_demo_trains_validates_and_translates(folder, precision):
    run = train_on_gpus(folder, f"demo{precision}", *TWO_LANES, *precision.split())
    best = max(row["bleu"] for row in metrics(run, "valid"))
    assert best > 70

    evaluate = ["evaluate", "data/synthetic", "--path", run, "--split", "valid", "--json"]
    scores = json.loads(pipetrain(*evaluate, *precision.split(), cwd=folder).stdout)
    assert scores["bleu"] == pytest.approx(best, abs=1)

    text = "".join((folder / "data/synthetic/valid.de-en.de.txt").read_text().splitlines(True)[:50])
    on_gpus, on_cpu = (
        pipetrain("translate", "--path", run, *flags, stdin=text).stdout.splitlines()
        for flags in (TWO_LANES, ["--cpu"])
    )
    assert len(on_gpus) == 50
    # Rounding may turn a near tie.
    assert sum(gpu != cpu for gpu, cpu in zip(on_gpus, on_cpu, strict=True)) <= 1


SHORT = ["--max-update", 8, "--log-interval", 1, "--update-freq", 2]


@pytest.fixture(scope="module")
def on_cpu(folder):
    return train(folder, "cpu", *SHORT)


@pytest.mark.parametrize(
    "flags",
    [
        "streams --pipeline-devices 0,1 --pipeline-share-devices",
        "rpc --pipeline-devices a/cuda:0,b/cuda:0",
        "native --pipeline-devices 0,0",
        "native --pipeline-devices 0,cpu",
        pytest.param("rpc --pipeline-devices 0,1", marks=two_gpus),
        pytest.param("native --pipeline-devices 0,1", marks=two_gpus),
        pytest.param(
            "native --pipeline-devices 0,1,0,1 --pipeline-balance 2,2,2,2", marks=two_gpus
        ),
        pytest.param(
            "native --pipeline-devices 0,0 --data-parallel 2 --update-freq 1", marks=two_gpus
        ),
    ],
)
def test_every_backend_gives_the_numbers_of_the_cpu(folder, on_cpu, tmp_path, flags):
    run = train_on_gpus(folder, tmp_path / "run", *SHORT, "--pipeline-backend", *flags.split())
    for event, key in [("train_inner", "loss"), ("train_inner", "gnorm"), ("valid", "loss")]:
        actual, expected = ([row[key] for row in metrics(r, event)] for r in (run, on_cpu))
        assert expected and actual == pytest.approx(expected, rel=1e-3)
    assert "bleu" in metrics(run, "valid")[-1]
