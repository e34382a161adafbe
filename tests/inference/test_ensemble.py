"""Several models at once. tests/fairseq/test_generate.py compares two with fairseq's ensemble."""

import json
import shutil
from pathlib import Path

import pytest

from pipetrain.inference.session import open_session, place_for_inference
from pipetrain.schema import Config
from tests.command import in_process, pipetrain
from tests.fairseq.parity import FIXTURES
from tests.toy import TOY

FACTORY = f"{Path(__file__).parents[2] / 'recipes/examples/seq2seq.py'}:build"
UNLIKE = f"{FIXTURES / 'post_norm.pt'}:{FIXTURES / 'unequal_untied.pt'}"
DATA = FIXTURES / "separate"


def rows(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def hypotheses(done):
    return [(h["text"], h["score"]) for row in rows(done) for h in row["hypotheses"]]


def assert_same(found, expected):
    assert found == [(text, pytest.approx(score, rel=1e-4)) for text, score in expected]


@pytest.mark.parametrize("balance", [None, [1, 6], [6, 1], [2, 3, 2]])
def test_every_lane_has_a_part_of_each_member_and_none_has_a_whole_one(balance):
    config = Config()
    config.common.cpu, config.data.path, config.pipeline.balance = True, str(DATA), balance
    config.pipeline.devices = list(map(str, range(len(balance or "01"))))
    with (
        open_session(UNLIKE, config, [], place_for_inference(config)) as session,
        session.engine(session.task()) as engine,
    ):
        held = [{name.partition("/")[0] for name in w.weights.tensors} for w in engine.workers]
    assert held == [{"member1", "member2"}] * len(config.pipeline.devices)


@pytest.mark.parametrize(
    "setup",
    [
        "--pipeline-devices a/cpu,b/cpu",
        pytest.param("--pipeline-backend native --pipeline-devices 0,1", marks=pytest.mark.slow),
    ],
)
def test_samples_from_an_ensemble_are_the_same_on_every_backend(setup):
    command = ["translate", DATA, "--path", UNLIKE, "--input", FIXTURES / "test.de", "--cpu"]
    command += ["--json", "--nbest", 2, "--sampling", "--sampling-topp", 0.9]
    assert_same(hypotheses(pipetrain(*command, *setup.split())), hypotheses(in_process(*command)))


def test_a_model_with_itself_is_that_model_whatever_colons_its_path_has(toy, toy_run, tmp_path):
    def evaluate(path):
        (row,) = rows(in_process("evaluate", toy, "--path", path, "--json"))
        return row | {"sentences_per_second": 0, "signature": 0, "chrf_signature": 0}

    odd = tmp_path / "12:30:05"
    odd.mkdir()
    shutil.copy(toy_run / "checkpoint_best.safetensors", odd)
    expected = pytest.approx(evaluate(toy_run), rel=1e-5)
    for path in (odd, f"{odd}:{toy_run}", f"{toy_run}:{odd}/checkpoint_best.pt:{odd}"):
        assert evaluate(path) == expected


def test_the_smoothed_loss_of_an_ensemble():
    path = FIXTURES / "post_norm.pt"
    one, two = (
        rows(in_process("evaluate", DATA, "--path", name, "--beam", 1, "--cpu", "--json"))[0]
        for name in (path, f"{path}:{path}")
    )
    assert one["loss"] > one["nll_loss"] and two["loss"] == pytest.approx(one["loss"], rel=1e-5)


def test_a_users_own_model_beside_a_transformer_has_the_mean_of_their_probabilities(
    toy, toy_run, train, tmp_path
):
    def first_tokens(path, *flags):
        done = in_process("generate", toy, "--path", path, "--score-reference", *flags)
        return [2 ** float(row.split()[1]) for row in done.stdout.splitlines() if row[0] == "P"]

    own = ["--model-factory", FACTORY]
    train(*own, "--max-update", 5)
    alone = zip(first_tokens(toy_run), first_tokens(tmp_path / "run", *own), strict=True)
    found = first_tokens(
        f"{toy_run}:{tmp_path / 'run'}", *own, "--pipeline-devices", "0,1", "--cpu"
    )
    assert found == pytest.approx([(one + other) / 2 for one, other in alone], rel=1e-3)


def test_members_that_do_not_fit_together_are_refused(toy, toy_run, tmp_path):
    def refusal(other):
        flags = ["--path", f"{toy_run}:{other}", "--input", toy / "test.de"]
        return in_process("translate", *flags, status=2).stderr

    other = shutil.copytree(toy, tmp_path / "other")
    (other / "train.de").write_text((other / "train.de").read_text().replace("a", "z"))
    in_process("train", other, *TOY, "--max-update", 1, "--save-dir", tmp_path / "z")
    in_process(
        "train",
        toy,
        *TOY,
        "-s",
        "en",
        "-t",
        "de",
        "--max-update",
        1,
        "--save-dir",
        tmp_path / "back",
    )
    assert "differ in their vocabulary" in refusal(tmp_path / "z")
    assert "translates en to de, but" in refusal(tmp_path / "back")
    assert "dictionaries of" in refusal(FIXTURES / "post_norm.pt")
    assert "as an ensemble it names 'missing'" in refusal("missing")
    assert "as an ensemble it names ''" in refusal("")
