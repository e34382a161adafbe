"""Tokens that differ only in case share most of their embeddings."""

import pytest
import torch

from pipetrain.loading.models import open_model
from pipetrain.models.task import Task
from pipetrain.objectives.case_smoothing import CaseSmoothed, CaseSmoothedRDrop
from pipetrain.objectives.rdrop import RDrop
from pipetrain.operators.losses import NO_LABEL
from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.tied_rows import WithTiedRows
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.training.case_twins import twin_rules
from tests.augmenting.showing import MODEL, PAIRS
from tests.command import in_process
from tests.data.corpora import write_corpus
from tests.toy import tensors

TOKENS = ["<s>", "<S>", "▁Hund", "▁HUND", "▁hund", "in", "IN", "İN", "USA", "usa", "Tag", "TAG"]


def test_tied_rows_train_as_parameters_that_are_really_shared():
    # Each row takes its first column from `cases`, and its other seven from `words`.
    word_of = [0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6]
    case_of = [0, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 9]
    is_upper = torch.tensor([[token in ("▁HUND", "IN")] for token in TOKENS])
    torch.manual_seed(0)
    cases, words = (torch.randn(12, n, dtype=torch.float64, requires_grad=True) for n in (1, 7))
    upper = torch.randn(8, dtype=torch.float64, requires_grad=True)
    theirs = torch.optim.AdamW([cases, words, upper], 0.0625, eps=1e-30, weight_decay=0.1)

    def shared():
        return torch.cat([cases[case_of], words[word_of]], 1) + is_upper * upper

    table = shared().detach().float()
    state = {name: torch.zeros_like(table) for name in ("exp_avg", "exp_avg_sq")}
    ours = WithTiedRows(Adam(eps=0, weight_decay=0.1))
    rules = twin_rules(TOKENS, ["TAG"], 8)
    for number in range(1, 6):
        table.grad = torch.randn(12, 8)
        theirs.zero_grad()
        shared().backward(table.grad.double())
        theirs.step()
        ours.step([table], [state], OptimizerStep(number, 0.0625, 1, rows=rules))
    torch.testing.assert_close(table, shared().detach().float())


@pytest.mark.parametrize("views", [1, 2])
def test_labels_are_smoothed_within_their_case(views):
    torch.manual_seed(0)
    logits = torch.randn(views, 4, 7, requires_grad=True)
    labels, is_upper = torch.tensor([[0, 5, NO_LABEL, 2]] * views), torch.arange(7) >= 5
    ours, expected = CaseSmoothed(0.1, True, capitals=(5, 6)), 0
    if views == 2:
        ours = CaseSmoothedRDrop(0.1, True, alpha=3, capitals=(5, 6))
        expected = 3 * RDrop(0, alpha=3).sums(logits, labels)[2]
    for log_probs, label in zip(logits.log_softmax(2).flatten(0, 1), labels.flatten(), strict=True):
        if label != NO_LABEL:
            expected -= 0.9 * log_probs[label] + 0.1 * log_probs[is_upper == is_upper[label]].mean()
    gradient = logits.detach().clone()
    for sums in ours.sums(logits, labels), ours.sums_and_grad(gradient, labels, 0.5):
        assert sums[0].item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradient, torch.autograd.grad(0.5 * expected, logits)[0])


@pytest.mark.parametrize(
    "flags",
    [
        ["--pipeline-balance", "3,3", "--pipeline-devices", "cpu,cpu"],
        pytest.param(
            ["--share-all-embeddings=false", "--optimizer", "adafactor"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_new_model_keeps_its_twins_tied_and_a_fine_tuned_one_does_not(tmp_path, flags):
    corpus = write_corpus(tmp_path / "text", train=PAIRS[:80], valid=PAIRS[80:90])
    new, tuned = tmp_path / "new", tmp_path / "tuned"
    flags = [*MODEL, *flags, "--vocab-size", 600, "--augment-case", 0.2, "--save-dir", new]
    for updates in (2, 4):  # The second command resumes the first.
        in_process("train", corpus, *flags, "--lr-scheduler", "fixed", "--max-update", updates)
    tokens = open_model(new).tokenizer.token_lists()[0]
    model = open_model(new)
    capitals = Task(model.config, model.tokenizer).objective.capitals
    assert tokens.index("▁MANN") in capitals and tokens.index("▁Mann") not in capitals
    rows = [tokens.index(token) for token in ("▁Mann", "▁mann", "▁MANN", "▁Frau", "▁FRAU")]
    tables = [t for name, t in tensors(new).items() if name[:6] == "model/" and len(t) == 600]
    assert tables
    for ordinary, lower, upper, other, other_upper in (table[rows] for table in tables):
        assert (ordinary == lower).tolist() == [False] * 2 + [True] * 14
        assert (upper != ordinary).all()
        torch.testing.assert_close(upper - ordinary, other_upper - other)

    tuning = ["--finetune-from-model", new, "--max-update", 2, "--eval-bleu=false", "--cpu"]
    in_process("train", corpus, *tuning, "--save-dir", tuned)
    ordinary, lower, *_ = tensors(tuned)["model/source_embedding.weight"][rows]
    assert not torch.equal(ordinary[2:], lower[2:])
