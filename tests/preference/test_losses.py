"""An update's loss and gradients, through the loader and the updater, against TRL's."""

import math
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.checkpoints.progress import Progress
from pipetrain.data.corpora.split import Split
from pipetrain.evaluation.validation import measure_loss
from pipetrain.interop.huggingface.decoder_weights import convert_decoder_weights
from pipetrain.interop.huggingface.repository import open_repository
from pipetrain.interop.huggingface.weights import open_weights
from pipetrain.loading.batches import Loader
from pipetrain.loading.models import open_model, open_outline
from pipetrain.models.task import Task
from pipetrain.operators import losses, projection
from pipetrain.schema import OptimizationConfig, complete_config
from pipetrain.training.reference import measure_margins
from pipetrain.training.updater import Updater
from tests.decoders import KINDS, AllInFloat64, OriginalDecoder, random_pairs, save_decoder
from tests.pretrained.made_up import Original, save_model
from tests.tiny import job_of, whole

PAIRS = 11
# The balance of a decoder and of T5, the lanes, the job's options, the batch size and the chunks.
LAYOUTS = {
    "unsplit": ([5], [9], [0], {}, PAIRS, 1),
    "split": ([2, 1, 2], [2, 4, 3], [0, 1, 0], {"recompute": "always"}, 4, 3),
    "zero bubble": ([2, 3], [5, 4], [0, 1], {"schedule": "zero_bubble"}, 6, 2),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folders of a starting model, and of one that training might make of it."""

    def save(kind, deviation):
        saving = save_model if kind == "t5" else save_decoder
        return saving(kind, tmp_path_factory.mktemp(kind) / "model", deviation=deviation)

    return cache(lambda kind: (save(kind, 0.3), save(kind, 0.25)))


class Side(list):
    def __init__(self, rows, side):
        super().__init__(rows)
        self.side, self.sizes = side, np.array([len(row) for row in rows])

    def load_into_memory(self):
        pass


def triples_for(kind):
    (prompts, chosen), rejected = random_pairs(0, PAIRS), random_pairs(1, PAIRS)[1]
    sides = [prompts, *([np.append(9, ids) for ids in side] for side in (chosen, rejected))]
    if kind == "t5":  # Its vocabulary is small, and 1 ends a sentence.
        return [[np.append(3 + ids[:-1] % 30, 1) for ids in side] for side in sides]
    return sides


def open_ours(kind, folder):
    """Return the config, the vocabulary and the weights."""
    if kind == "t5":
        checkpoint = open_model(folder)
        return checkpoint.config, checkpoint.tokenizer.vocabulary, checkpoint.tensors
    config, vocabulary = open_outline(str(folder))
    family = Task(config, SimpleNamespace(vocabulary=vocabulary)).family
    stored = open_weights(open_repository(str(folder)))
    config.model, weights = convert_decoder_weights(stored, family)
    return config, vocabulary, weights


def open_theirs(kind, folder):
    return (
        Original(kind, folder, torch.float64)
        if kind == "t5"
        else OriginalDecoder(folder, torch.float64)
    ).model


def our_step(kind, folders, method, beta, layout):
    """Return the logs of validation and of one update on all the pairs, and its gradients."""
    of_decoder, of_t5, lanes, options, batch_size, chunks = LAYOUTS[layout]
    config, vocabulary, first_weights = open_ours(kind, folders[0])
    config.data.preference, config.data.batch_size = method, batch_size
    config.data.required_batch_size_multiple = 1
    config.optimization.preference_beta, config.optimization.lr = beta, 0.0
    complete_config(config)
    task, (sources, *translations) = (
        Task(config, SimpleNamespace(vocabulary=vocabulary)),
        triples_for(kind),
    )
    chosen, rejected = (Side(side, vocabulary.target) for side in translations)
    split = Split("train", Side(sources, vocabulary.source), chosen, rejected=rejected)
    train, valid = (Loader(split, task, training=training) for training in (True, False))
    balance = of_t5 if kind == "t5" else of_decoder
    job = job_of(task.blocks, balance, lanes, starts_empty=True, **options)
    with closing(StreamsEngine(job)) as engine:
        engine.load(first_weights)
        for loader in (train, valid) if method == "dpo" else ():
            loader.reference[:] = np.nan
            measure_margins(engine, loader, chunks, lambda: None)
        engine.load(open_ours(kind, folders[1])[2])
        validated = measure_loss(engine, valid, chunks)
        (group,) = train.epoch(1, 0, PAIRS, chunks)
        trained = Updater(config, engine, Progress()).update(group, train.count(group))
        summed = engine.read_state(lambda state: whole(state.replace_prefix("gradient/", "")))
    gradients = {name: gradient / trained.tokens for name, gradient in summed.items()}
    trained.seconds = 1
    logs = [meter.summary(train.pair_metrics) for meter in (validated, trained)]
    return logs, gradients, task.family.weight_names()


def plain_dpo_step(model, reference, triples, beta):
    """TRL's DPO takes no encoder-decoder, so this is its formula on transformers' own loss."""

    def margin(model, source, *translations):
        chosen, rejected = (
            -len(ids) * model(torch.tensor(source)[None], labels=torch.tensor(ids)[None]).loss
            for ids in translations
        )
        return chosen - rejected

    with AllInFloat64():
        gains = [margin(model, *t) - margin(reference, *t) for t in zip(*triples, strict=True)]
    rewards = beta * torch.stack(gains)
    (loss := -F.logsigmoid(rewards).mean()).backward()
    means = loss, (rewards > 0).double().mean(), rewards.mean()
    return dict(
        zip(
            ("loss", "reward_accuracy", "reward_margin"), map(torch.Tensor.item, means), strict=True
        )
    )


@pytest.mark.parametrize("method", ["cpo", "dpo"])
@pytest.mark.parametrize(
    ("kind", "beta"),
    [
        ("llama", None),
        ("t5", 0.3),
        *(pytest.param(kind, 0.5, marks=pytest.mark.slow) for kind in KINDS if kind != "gemma3"),
    ],
)
def test_the_loss_the_rewards_and_every_gradient_in_float64(
    kind, beta, method, saved, float64, tmp_path, monkeypatch
):
    from tests.preference.trl_oracle import trl_step  # TRL takes seconds to import.

    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", {"cpu": 1})
    monkeypatch.setattr(projection, "_MIN_ROWS", 16)
    reference, model = (open_theirs(kind, folder) for folder in saved(kind))
    if (kind, method) == ("t5", "dpo"):
        expected = plain_dpo_step(model, reference, triples_for(kind), beta)
    else:
        settings = {"beta": beta} if beta else {}
        expected = trl_step(method, model, reference, triples_for(kind), tmp_path, **settings)
    assert 0 < expected["reward_accuracy"] < 1
    expected["loss"] /= math.log(2)
    theirs = dict(model.named_parameters(remove_duplicate=False))
    for layout in LAYOUTS:
        default = OptimizationConfig.preference_beta
        logs, gradients, names = our_step(kind, saved(kind), method, beta or default, layout)
        for log in logs:
            assert {key: log[key] for key in expected} == pytest.approx(expected, rel=1e-9)
        wanted = {name: torch.cat([theirs[p].grad for p in names[name]]) for name in gradients}
        torch.testing.assert_close(gradients, wanted, rtol=1e-7, atol=1e-10)
        assert sum(map(torch.numel, wanted.values())) == sum(map(torch.numel, model.parameters()))
