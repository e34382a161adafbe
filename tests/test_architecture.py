"""The examples of docs/architecture.md, trained and decoded through the command line."""

import re
from pathlib import Path

import pytest
import torch

from pipetrain import Translator
from pipetrain.models import task
from pipetrain.models.families import FAMILIES
from pipetrain.operators import table
from tests.command import in_process, metrics
from tests.toy import tensors

PAGE = Path(__file__).parents[1] / "docs/architecture.md"
FLAGS = ["--arch", "transformer_tiny", "--max-update", 30, "--pipeline-devices", "0,1"]


@pytest.fixture
def examples(monkeypatch):
    """Run the page's code, and return what it defines. The tables are restored afterwards."""
    monkeypatch.setattr(table, "FAST_FORMS", dict(table.FAST_FORMS))
    monkeypatch.setitem(FAMILIES, "transformer_tiny", None)
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.S | re.M):
        exec(code, names)
    return names


def test_the_operators_form_is_installed_and_equals_its_reference(examples):
    soft_cap, x = examples["soft_cap"], torch.linspace(-90, 90, 7)
    ((run, accepts),) = soft_cap.forms
    assert accepts(x, 30.0)
    torch.testing.assert_close(run(x, 30.0), soft_cap.reference(x, 30.0))


def test_the_family_trains_its_layer_and_decodes_as_it_trains(examples, train, toy, tmp_path):
    train(*FLAGS)
    weights = tensors(tmp_path / "run")
    assert (weights["model/decoder.0.gain"] != 1).all()
    rows, columns = weights["model/decoder.0.attention.qkv.weight"].shape
    assert rows < 3 * columns

    # `score` decodes with the caches, and validation takes one forward pass.
    sides = [(toy / f"valid.{language}").read_text().splitlines() for language in ("de", "en")]
    with Translator(tmp_path / "run/checkpoint_last.safetensors", cpu=True) as translator:
        log_probs = translator.score(*sides)
    lengths = [len(target.split()) + 1 for target in sides[1]]
    nats = -sum(log_probs) / sum(lengths)
    bits = metrics(tmp_path / "run", "valid")[-1]["nll_loss"]
    assert nats == pytest.approx(bits * torch.tensor(2).log().item(), rel=1e-3)
    output = in_process("translate", "--path", tmp_path / "run", "--input", toy / "valid.de").stdout
    assert len(output.splitlines()) == len(lengths)


@pytest.mark.parametrize(
    ("factory", "name", "arguments"),
    [
        ("make_objective", "Agreement", []),
        ("make_objective", "Preference", []),
        ("make_optimizer", "Momentum", [0.9]),
    ],
)
def test_the_objectives_and_the_optimiser_lower_the_loss(
    factory, name, arguments, examples, train, tmp_path, monkeypatch
):
    made = []
    monkeypatch.setattr(
        task, factory, lambda *_: made.append(examples[name](*arguments)) or made[-1]
    )
    train(*FLAGS)
    losses = [row["nll_loss"] for row in metrics(tmp_path / "run", "valid")]
    assert made and losses[-1] < losses[0]
