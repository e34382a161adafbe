"""A run that is passed from backend to backend, against the same run in one stage."""

import pytest

from tests.backends.runs import SMOOTH
from tests.command import in_process
from tests.toy import history

UPDATES = 8


def leg(last, backend, balance, devices, flags="--update-freq 2"):
    split = (
        f"--pipeline-backend {backend} --pipeline-balance {balance} --pipeline-devices {devices}"
    )
    return backend, f"{split} {flags} --max-update {last}".split()


# Between them, every backend follows every other. An epoch's nine batches make five updates, and
# in the fifth the second replica has no batch.
ROUTES = {
    "native, then rpc": [
        leg(2, "streams", "2,4", "0,1"),
        leg(4, "native", "1,3,2", "0,1,0"),
        leg(6, "rpc", "4,2", "a/cpu,b/cpu"),
        leg(UPDATES, "streams", "6", "0"),
    ],
    "rpc, then two native replicas": [
        leg(1, "streams", "6", "0"),
        leg(3, "rpc", "1,5", "a/cpu:0,a/cpu:1"),
        leg(6, "native", "3,3", "0,1", "--pipeline-model-parallel --distributed-world-size 4"),
        leg(UPDATES, "streams", "1,1,1,3", "0,1,2,0"),
    ],
}


METHODS = ["--optimizer", "muon", "--rdrop-alpha", 2, "--use-ema", "--ema-decay", 0.5]


@pytest.mark.parametrize(
    ("route", "methods"),
    [
        ("native, then rpc", []),
        pytest.param("rpc, then two native replicas", METHODS, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_curve_goes_on_over_backends_splits_and_replicas(toy, tmp_path, capfd, route, methods):
    legs = ROUTES[route]
    train = ["train", toy, *SMOOTH, *methods, "--pipeline-chunks", 3, "--clip-norm", 1]
    train += ["--eval-bleu", "--beam", 2, "--validate-interval-updates", 1]
    whole, passed = tmp_path / "whole", tmp_path / "passed"
    in_process(*train, "--update-freq", 2, "--max-update", UPDATES, "--save-dir", whole)

    for backend, flags in legs:
        shown = in_process(*train, *flags, "--save-dir", passed).stderr + capfd.readouterr().err
        assert shown.count(f"backend: {backend},") == shown.count("done after update") == 1

    assert (passed / "train.log").read_text().count("resuming from") == len(legs) - 1
    for event in "train_inner", "valid":
        rows, expected = history(passed, event), history(whole, event)
        assert len(rows) == len(expected) == UPDATES
        for key in expected[0].keys() - {"event"}:
            curve = [row[key] for row in expected]
            assert [row[key] for row in rows] == pytest.approx(curve, rel=1e-4), key
    assert len({row["bleu"] for row in expected}) > 2
