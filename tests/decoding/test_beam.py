"""Batched, cached beam search against a plain one that runs the oracle for every hypothesis."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.decoding.beam import _top, beam_search
from pipetrain.model.incremental import CachedDecoder
from pipetrain.runtime.context import Context
from pipetrain.runtime.weights import build_modules, named_tensors
from pipetrain.schema import GenerationConfig
from tests.oracle import EOS, PAD, Oracle
from tests.tiny import make_job, model_config, sentences

UNK = 3


def plain_search(oracle, source, limit, config):
    alive, finished = [(0.0, [])], []
    for step in range(limit + 1):
        prefixes = [[EOS, *tokens] for _, tokens in alive]
        rows = oracle.log_probs([source] * len(alive), prefixes)[:, -1].tolist()
        candidates = [
            (score + log_prob - config.unkpen * (token == UNK), [*tokens, token])
            for (score, tokens), row in zip(alive, rows, strict=True)
            for token, log_prob in enumerate(row)
            if (token == EOS if step == limit else token != PAD)
            and not (token == EOS and step < min(config.min_len, limit))
        ]
        candidates.sort(reverse=True)
        finished += [
            (score / len(tokens) ** config.lenpen, tokens)
            for score, tokens in candidates[: config.beam]
            if tokens[-1] == EOS
        ]
        if len(finished) >= config.beam:
            break
        alive = [each for each in candidates if each[1][-1] != EOS][: config.beam]
    return max(finished)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_each_sentence_of_a_batch_gets_its_own_best_hypothesis(seed):
    rng = np.random.default_rng(seed)
    pre_norm = bool(seed % 2)
    model = model_config(encoder_normalize_before=pre_norm, decoder_normalize_before=pre_norm)
    job = make_job(model)
    modules = build_modules(job.make_blocks(), seed, "cpu")
    modules["output"].weight[[EOS, UNK]] *= 2  # So that hypotheses end at different steps.
    state = {f"model/{name}": t for name, t in named_tensors(modules, job.plan).items()}
    config = GenerationConfig(
        beam=[1, 2, 5, 45][seed % 4],  # The last is wider than the vocabulary.
        lenpen=rng.choice([0, 0.6, 1, 2]),
        unkpen=rng.choice([0, 3]),
        min_len=int(rng.integers(0, 4)),
    )
    sources, limits = sentences(rng, rng.integers(2, 9, 5)), rng.integers(1, 8, 5).tolist()

    found = beam_search(CachedDecoder(modules, sources, Context()), limits, config)
    for source, limit, hypothesis in zip(sources, limits, found, strict=True):
        score, tokens = plain_search(Oracle(model, state), source, limit, config)
        assert hypothesis == (tokens, pytest.approx(score, rel=1e-4))


@given(length=st.integers(1, 700), multiple=st.sampled_from([1, 8, 64]), count=st.integers(1, 12))
def test_the_quick_top_is_torchs(length, multiple, count):
    generator = torch.Generator().manual_seed(length)
    values = torch.randn(3, length * multiple, generator=generator)
    count = min(count, values.shape[1])
    best, places = _top(values, count)
    assert best.equal(values.topk(count).values) and values.gather(1, places).equal(best)
