"""Batched, cached beam search against a plain one that runs the oracle for every hypothesis."""

from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipetrain import kernels
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.inference import probabilities
from pipetrain.inference.probabilities import top
from pipetrain.models.layers.caches import History, Lineage
from pipetrain.schema import GenerationConfig
from tests.oracle import EOS, PAD, Oracle
from tests.tiny import load, make_job, model_config, random_split, search, sentences, state_of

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


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_each_sentence_gets_its_own_best_hypothesis_on_any_split(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pre_norm = bool(seed % 2)
    model = model_config(encoder_normalize_before=pre_norm, decoder_normalize_before=pre_norm)
    if seed % 3:  # The logits come a few sentences at a time.
        monkeypatch.setattr(probabilities, "_LOGITS", {"cpu": 0})
        monkeypatch.setattr(probabilities, "_MOST_LOGITS", 0)
        monkeypatch.setattr(probabilities, "_FEWEST_ROWS", 4)
    if seed % 5 == 0 or seed == 7:  # As on a GPU.
        monkeypatch.setattr(kernels, "PRECISIONS", set())
    config = GenerationConfig(
        beam=[1, 2, 5, 45][seed % 4],  # The last is wider than the vocabulary.
        lenpen=rng.choice([0, 0.6, 1, 2]),
        unkpen=rng.choice([0, 3]),
        min_len=int(rng.integers(0, 4)),
    )
    sources, limits = (
        sentences(rng, rng.integers(2, 9, 7)),
        rng.integers(1, 6 if config.beam > 9 else 20, 7).tolist(),
    )
    with closing(StreamsEngine(make_job(model, *random_split(rng, 8), seed=seed))) as engine:
        state = state_of(engine)
        state["model/output.weight"][[EOS, UNK]] *= 2  # So that hypotheses end at different steps.
        load(engine, state)
        found = search(engine, sources, limits, config, batch=int(rng.integers(1, 8)))
    for source, limit, hypothesis in zip(sources, limits, found, strict=True):
        score, tokens = plain_search(Oracle(model, state), source, limit, config)
        assert hypothesis == (tokens, pytest.approx(score, rel=1e-4))


@pytest.mark.parametrize("cache", [History, Lineage])
def test_a_search_past_its_room_gives_sentences_up_and_caches_grow_in_blocks(cache, monkeypatch):
    sources, config = sentences(np.random.default_rng(0), [5] * 16), GenerationConfig(min_len=99)
    extend, sizes = cache.extend, {}
    if cache is History:
        monkeypatch.setattr(kernels, "PRECISIONS", set())

    def watched(history, new, step):
        found = extend(history, new, step)
        storage = (found if cache is History else history.table).untyped_storage()
        sizes[storage] = storage.nbytes() / (2 * 16 * 4)
        return found

    with closing(StreamsEngine(make_job(model_config(layers=1)))) as engine:
        expected = search(engine, sources, [60] * 16, config)
        monkeypatch.setattr(cache, "extend", watched)
        found = search(engine, sources, [60] * 16, config, room=16 * 5 * 16)
    assert [h and h.tokens for h in found] == [h.tokens for h in expected[:4]] + [None] * 12
    assert 1 < len(sizes) <= 9 and max(sizes.values()) < 1.1 * 16 * 5 * 16


@given(length=st.integers(1, 700), multiple=st.sampled_from([1, 8, 64]), count=st.integers(1, 12))
def test_the_quick_top_is_torchs(length, multiple, count):
    generator = torch.Generator().manual_seed(length)
    values = torch.randn(3, length * multiple, generator=generator)
    count = min(count, values.shape[1])
    best, places = top(values, count)
    assert best.equal(values.topk(count).values) and values.gather(1, places).equal(best)
