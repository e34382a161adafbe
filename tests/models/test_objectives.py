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
from pipetrain.models.pairs import Pairs
from pipetrain.models.transformer import TransformerFamily
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.objective import Objective, SentenceObjective
from pipetrain.operators import Projection, losses, projection
from pipetrain.runtime.context import Backward, Context
from pipetrain.runtime.job import Chunk
from tests.oracle import EOS, Oracle
from tests.tiny import (
    VOCABULARY,
    assert_matches_oracle,
    gradients_of,
    job_of,
    make_job,
    model_config,
    random_pairs,
    random_split,
    state_of,
    use_references,
)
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


def torchs_cross_entropy(smoothing, logits, labels):
    loss = partial(F.cross_entropy, logits[0], labels[0], reduction="sum")
    return torch.stack([loss(label_smoothing=smoothing * VOCAB / (VOCAB - 1)), loss()])


@pytest.fixture
def slices_of(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", {"cpu": 3 * VOCAB})
    return partial(monkeypatch.setattr, projection, "_MIN_ROWS")


@pytest.mark.parametrize("rows", [1, 4, 7, 999])
@pytest.mark.parametrize("loss_weight", [1.0, 0.5, 128.0])
@pytest.mark.parametrize(
    ("objective", "plain"),
    [
        (SmoothedCrossEntropy(0), partial(torchs_cross_entropy, 0)),
        (SmoothedCrossEntropy(0.2), partial(torchs_cross_entropy, 0.2)),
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
    sums = objective.compute(Projection(x, weight), context.data, context)
    (loss_weight * sums[0]).backward(retain_graph=True)
    torch.testing.assert_close((sums, x.grad, weight.grad), (expected, *gradients))
    with pytest.raises(RuntimeError, match="the loss was changed"):
        (0.3 * sums[0]).backward()  # The forward pass has already used the loss's weight.


def test_a_split_model_with_a_loss_in_many_slices(slices_of):
    slices_of(3)
    config = model_config(share_all_embeddings=True)
    with closing(StreamsEngine(make_job(config, [4, 4], [0, 1], recompute="always"))) as engine:
        assert_matches_oracle(engine, config, [random_pairs(np.random.default_rng(0), 12)], 2)


def test_a_new_objective_needs_no_change_to_the_trainer(train, tmp_path, monkeypatch):
    flags = ["--max-update", 3, "--pipeline-balance", "3,3", "--pipeline-chunks", 2]
    train(*flags, name="usual")
    monkeypatch.setattr(task, "make_objective", lambda *_: Agreement())
    train(*flags)
    rows = zip(history(tmp_path / "run"), history(tmp_path / "usual"), strict=True)
    for row, usual in rows:
        assert (row["wpb"], row["bsz"]) == (usual["wpb"], usual["bsz"])
        assert row["loss"] == pytest.approx(row["nll_loss"] + row.get("gap", 0))
        assert row["event"] == "valid" or row["gap"] > 1e-6  # The views differ by dropout.


@dataclass(frozen=True)
class Preference(SentenceObjective):
    """Prefers each target to the same without its first half, so the views differ in length."""

    views = 2

    def expand(self, sources, targets):
        return [*sources] * 2, [*targets, *(target[len(target) // 2 :] for target in targets)]

    def sentence_sums(self, log_probs, lengths):
        means = log_probs / lengths
        return torch.stack([-F.logsigmoid(means[0] - means[-1]).sum(), -log_probs[0].sum()])


@pytest.mark.parametrize("seed", range(4))
def test_an_objective_that_scores_sentences_gets_the_unsplit_gradients(
    seed, slices_of, monkeypatch
):
    slices_of(4)
    if seed == 3:
        use_references(monkeypatch)
    rng, config, objective = np.random.default_rng(seed), model_config(), Preference()
    make_blocks = partial(TransformerFamily(config, VOCABULARY).blocks, objective)
    options = {"recompute": ["never", "always"][seed % 2], "schedule": "zero_bubble"}
    chunks = [objective.expand(*random_pairs(rng, 3)) for _ in range(2)]
    with closing(StreamsEngine(job_of(make_blocks, *random_split(rng, 8), **options))) as engine:
        oracle, batch = Oracle(config, state_of(engine)), [Chunk(Pairs(*c, EOS, 2)) for c in chunks]
        loss, gradients = engine.accumulate([batch], 2.0).results["loss"], gradients_of(engine)

    def mean_log_prob(source, target):
        log_probs = oracle.log_probs([source], [[EOS, *target[:-1]]])[0]
        return log_probs[range(len(target)), target].mean()

    means = [torch.stack(list(map(mean_log_prob, *chunk))).view(2, -1) for chunk in chunks]
    expected = sum(-F.logsigmoid(chosen - rejected).sum() for chosen, rejected in means)
    (2 * expected).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(
        gradients, oracle.gradients(), rtol=1e-4, atol=1e-5, check_dtype=False
    )
