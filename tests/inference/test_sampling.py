"""Samples follow the model's probabilities, and their seed alone."""

import json
import math
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.cli import reading
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.inference.sampling import Sampler
from pipetrain.models.task import Task
from pipetrain.schema import Config, GenerationConfig
from tests.command import in_process
from tests.oracle import EOS, PAD, Oracle
from tests.tiny import VOCAB, make_job, model_config, state_of

DRAWS = 6000


def narrowed(probabilities, topk=-1, topp=-1):
    """fairseq's rules, one token at a time."""
    kept, mass = {}, 0
    for token in np.argsort(-probabilities):
        if len(kept) == topk or 0 < topp <= mass or not probabilities[token]:
            break
        kept[token], mass = probabilities[token], mass + probabilities[token]
    return {token: share / mass for token, share in kept.items()}


def assert_frequencies(counts, expected):
    """Pearson's test, at four standard deviations. The rare outcomes count as one."""
    assert counts.keys() <= expected.keys()
    total = counts.total()
    cells = [(counts[key], total * share) for key, share in expected.items() if total * share >= 10]
    if (rest := total - sum(mean for _, mean in cells)) > 1e-3:
        cells.append((total - sum(seen for seen, _ in cells), rest))
    statistic, freedom = sum((seen - mean) ** 2 / mean for seen, mean in cells), len(cells) - 1
    assert freedom > 3 and statistic < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    ("temperature", "topk", "topp"), [(1, -1, -1), (0.6, -1, -1), (1.5, 3, -1), (1, -1, 0.5)]
)
@torch.no_grad()
def test_whole_translations_come_as_often_as_the_plain_model_says(temperature, topk, topp):
    model, source = model_config(layers=1), np.array([5, 9, 7, EOS])
    generation = GenerationConfig(
        max_len_b=2, sampling=True, sampling_topk=topk, sampling_topp=topp, temperature=temperature
    )
    words = Dictionary((f"w{number}", 1) for number in range(VOCAB - 4))
    task = Task(
        Config(model=model, generation=generation), SubwordTokenizer("de", "en", words, words)
    )
    with closing(StreamsEngine(make_job(model))) as engine:
        oracle = Oracle(model, state_of(engine))
        outputs = SequenceGenerator(task, engine).search([source] * DRAWS)
    found = [ranked[0].tokens for ranked in outputs]

    def following(prefix, banned):
        log_probs = oracle.log_probs([source], [[EOS, *prefix]])[0, -1]
        probabilities = (log_probs / temperature).softmax(0).numpy()
        probabilities[banned] = 0
        return narrowed(probabilities, topk, topp).items()

    expected = {
        (first, second, EOS)[: 2 if second == EOS else 3]: one * other
        for first, one in following([], [PAD, EOS])
        for second, other in following([first], [PAD])
    }
    assert_frequencies(Counter(map(tuple, found)), expected)


@pytest.mark.parametrize(("topk", "topp"), [(-1, 0.9), (100, 0.99), (5000, -1)])
def test_a_nucleus_of_any_size_in_a_large_vocabulary(topk, topp):
    logits = torch.randn(1001, generator=torch.Generator().manual_seed(0))
    rows = torch.stack([logits, 3 * logits]).log_softmax(1)
    sampler = Sampler(GenerationConfig(sampling_topk=topk, sampling_topp=topp), range(2 * DRAWS))
    drawn = sampler.sample(rows.repeat(DRAWS, 1), range(2 * DRAWS)).view(DRAWS, 2)
    for row, tokens in zip(rows, drawn.T.tolist(), strict=True):
        assert_frequencies(Counter(tokens), narrowed(row.double().exp().numpy(), topk, topp))


def test_a_sample_depends_on_its_seed_and_its_line_and_on_nothing_else(
    toy, toy_run, tmp_path, monkeypatch
):
    def sample(*flags):
        return in_process("translate", *command, "--input", tmp_path / "test.de", *flags).stdout

    command = ["--path", toy_run, "--sampling", "--temperature", 2, "--max-len-b", 10]
    for lang in ("de", "en"):
        (tmp_path / f"test.{lang}").write_text("a b c d\n" * 20 + (toy / "test.de").read_text())
    first = sample()
    assert len(set(first.splitlines()[:20])) > 15 and sample("--seed", 2) != first
    assert sample("--batch-size", 1) == sample("--pipeline-devices", "0,1,0", "--cpu") == first
    monkeypatch.setattr(reading, "BLOCK_LINES", 7)
    assert sample("--seed", 1) == first
    printed = in_process("generate", tmp_path, *command).stdout.splitlines()
    assert [line.split("\t")[2] for line in printed if line[0] == "D"] == first.splitlines()

    several = [json.loads(row)["hypotheses"] for row in sample("--json", "--nbest", 4).splitlines()]
    for line, rows in zip(first.splitlines(), several, strict=True):
        scores = [row["score"] for row in rows]
        assert line in [row["text"] for row in rows] and scores == sorted(scores, reverse=True)
        assert len(rows) == 4
