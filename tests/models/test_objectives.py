"""Objectives in slices of rows, against plain autograd on all the logits."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models import task
from pipetrain.models.layers import projection
from pipetrain.objectives.objective import Objective
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.runtime.context import Backward, Context
from tests.tiny import assert_matches_oracle, make_job, model_config, random_pairs
from tests.toy import history

VOCAB = 11


@dataclass(frozen=True)
class Agreement(Objective):
    """Two views and a metric of its own, with nothing but `sums`."""

    metrics = ("loss", "nll_loss", "gap")
    views = 2

    def sums(self, logits, labels):
        nll = F.cross_entropy(logits.mT, labels, reduction="sum") / len(logits)
        gap = (logits[0].softmax(1) - logits[-1].softmax(1)).square().sum()
        return torch.stack([nll + gap, nll, gap])


def torchs_own(smoothing, logits, labels):
    loss = partial(F.cross_entropy, logits[0], labels[0], reduction="sum")
    return torch.stack([loss(label_smoothing=smoothing * VOCAB / (VOCAB - 1)), loss()])


@pytest.fixture
def slices_of(monkeypatch):
    monkeypatch.setattr(projection, "_LOGITS", {"cpu": 3 * VOCAB})
    return partial(monkeypatch.setattr, projection, "_MIN_ROWS")


@pytest.mark.parametrize("rows", [1, 4, 7, 999])
@pytest.mark.parametrize("loss_weight", [1.0, 0.5, 128.0])
@pytest.mark.parametrize(
    ("objective", "plain"),
    [
        (SmoothedCrossEntropy(0), partial(torchs_own, 0)),
        (SmoothedCrossEntropy(0.2), partial(torchs_own, 0.2)),
        (Agreement(), Agreement().sums),
    ],
    ids=["plain", "smoothed", "two views"],
)
def test_any_slices_give_the_whole_loss_and_gradients(
    objective, plain, rows, loss_weight, slices_of
):
    slices_of(rows)
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in (26, VOCAB))
    labels, views = torch.randint(VOCAB, (26,)), objective.views
    expected = plain((x @ weight.T).view(views, -1, VOCAB), labels.view(views, -1))
    gradients = torch.autograd.grad(loss_weight * expected[0], [x, weight])

    context = Context(SimpleNamespace(labels=labels, views=views), backward=Backward(loss_weight))
    sums = projection.projected_sums(context, x, weight, objective)
    context.backward.run([])
    torch.testing.assert_close((sums, x.grad, weight.grad), (expected, *gradients))
    with pytest.raises(RuntimeError, match="does not require grad"):
        (0.5 * sums[0]).backward()  # Its weight was settled in the forward pass.


def test_a_split_model_with_a_loss_in_many_slices(slices_of):
    slices_of(3)
    config = model_config(share_all_embeddings=True)
    with closing(StreamsEngine(make_job(config, [4, 4], [0, 1], recompute="always"))) as engine:
        assert_matches_oracle(engine, config, [random_pairs(np.random.default_rng(0), 12)], 2)


def test_a_new_objective_needs_no_change_to_the_trainer(train, tmp_path, monkeypatch):
    flags = ["--max-update", 3, "--pipeline-balance", "3,3", "--pipeline-chunks", 2]
    train(*flags, name="usual")
    monkeypatch.setattr(task, "make_objective", lambda config: Agreement())
    train(*flags)
    rows = zip(history(tmp_path / "run"), history(tmp_path / "usual"), strict=True)
    for row, usual in rows:
        assert (row["wpb"], row["bsz"]) == (usual["wpb"], usual["bsz"])
        assert row["loss"] == pytest.approx(row["nll_loss"] + row.get("gap", 0))
        assert row["event"] == "valid" or row["gap"] > 1e-6  # The views differ by dropout.
