"""A literal <pad> in segmented text, which fairseq takes for padding."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipetrain.models.pairs import Pairs, hide
from pipetrain.objectives.objective import NO_LABEL
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from tests.command import in_process
from tests.data.corpora import write_corpus
from tests.oracle import EOS, PAD


def test_in_a_source_it_changes_nothing(toy_run, tmp_path):
    found = []
    for space in (" ", " <pad> "):
        pairs = [(space.join("abc") + space, "A B C"), (space + "d e f g", "D E F G")]
        folder = write_corpus(tmp_path / str(len(space)), test=pairs)
        scores = json.loads(in_process("evaluate", folder, "--path", toy_run, "--json").stdout)
        text = in_process("translate", "--path", toy_run, "--input", folder / "test.de").stdout
        found.append((pytest.approx(scores["loss"]), scores["chrf"], text))
    assert found[0] == found[1]


def test_in_a_target_it_has_no_label_and_takes_up_no_position():
    targets = [hide(np.array(row), PAD) for row in ([PAD, 5, PAD, PAD, 6, EOS], [7, PAD, 8, EOS])]
    pairs = Pairs([np.array([EOS])] * 2, targets, EOS)
    data = pairs.to("cpu")
    assert data.target.tokens.tolist() == [EOS, PAD, 5, PAD, PAD, 6, EOS, 7, PAD, 8]
    assert data.target.hidden.equal(data.target.tokens == PAD) and pairs.hidden_tokens == 4
    assert data.target.positions[~data.target.hidden].tolist() == [0, 1, 2, 0, 1, 2]
    assert data.labels[data.labels != NO_LABEL].tolist() == [5, 6, EOS, 7, 8, EOS]


def test_a_position_without_a_label_adds_no_loss_and_no_gradient():
    logits = torch.randn(1, 4, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([[3, NO_LABEL, 0, NO_LABEL]])
    loss = F.cross_entropy(logits[0], labels[0], reduction="sum", label_smoothing=0.1)
    objective = SmoothedCrossEntropy(0.1, over_all=True)
    sums, slopes = objective.sums_and_slopes(logits.detach().clone(), labels, 2.0)
    assert [sums[0].item(), objective.sums(logits, labels)[0].item()] == pytest.approx(
        [loss.item()] * 2
    )
    torch.testing.assert_close(slopes, torch.autograd.grad(2 * loss, logits)[0])
