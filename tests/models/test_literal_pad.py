"""A literal <pad> in segmented text, which fairseq takes for padding."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.pairs import Pairs, mask_token
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.operators.losses import NO_LABEL
from tests import tiny
from tests.command import in_process
from tests.data.corpora import write_corpus
from tests.oracle import EOS, PAD, Oracle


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
    targets = [
        mask_token(np.array(row), PAD) for row in ([PAD, 5, PAD, PAD, 6, EOS], [7, PAD, 8, EOS])
    ]
    pairs = Pairs([np.array([EOS])] * 2, targets, EOS)
    data = pairs.to("cpu")
    assert data.target.tokens.tolist() == [EOS, PAD, 5, PAD, PAD, 6, EOS, 7, PAD, 8]
    assert data.target.masked.equal(data.target.tokens == PAD) and pairs.masked_tokens == 4
    assert data.target.positions[~data.target.masked].tolist() == [0, 1, 2, 0, 1, 2]
    assert data.labels[data.labels != NO_LABEL].tolist() == [5, 6, EOS, 7, 8, EOS]


def test_a_position_without_a_label_adds_no_loss_and_no_gradient():
    logits = torch.randn(1, 4, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([[3, NO_LABEL, 0, NO_LABEL]])
    loss = F.cross_entropy(logits[0], labels[0], reduction="sum", label_smoothing=0.1)
    objective = SmoothedCrossEntropy(0.1, over_all=True)
    grad = logits.detach().clone()
    sums = objective.sums_and_grad(grad, labels, 2.0)
    assert [sums[0].item(), objective.sums(logits, labels)[0].item()] == pytest.approx(
        [loss.item()] * 2
    )
    torch.testing.assert_close(grad, torch.autograd.grad(2 * loss, logits)[0])


def test_on_both_sides_it_gives_the_loss_and_gradients_of_a_masking_model():
    sources = [np.array(row) for row in ([4, PAD, 5, EOS], [PAD, 6, 7, 8, PAD, EOS], [9, EOS])]
    targets = [np.array(row) for row in ([PAD, 5, PAD, PAD, 6, EOS], [7, PAD, EOS], [8, 9, EOS])]
    read = [tiny.VOCABULARY.source.truncate(source, 99) for source in sources]
    batch = tiny.as_batch((read, [mask_token(target, PAD) for target in targets]), chunks=2)
    config = tiny.model_config(share_all_embeddings=True)
    with closing(StreamsEngine(tiny.make_job(config))) as engine:
        tiny.curve(engine, updates=1)  # The row of <pad> is then no longer zero.
        oracle = Oracle(config, tiny.state_of(engine))
        loss, _ = oracle.loss(sources, targets, tiny.SMOOTHING)
        assert engine.accumulate([batch]).results["loss"] == pytest.approx(loss, rel=1e-5)
        found = {name: gradient.double() for name, gradient in tiny.gradients_of(engine).items()}
        torch.testing.assert_close(found, oracle.gradients(), rtol=1e-4, atol=1e-5)
