"""Batched, cached beam search against a plain one that runs the oracle for every hypothesis."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.inference import probabilities
from pipetrain.models.layers.kv_cache import SelfAttentionCache
from pipetrain.operators.decoding import grouped_topk
from pipetrain.schema import GenerationConfig
from tests.oracle import EOS, PAD, Oracle
from tests.tiny import (
    VOCABULARY,
    load,
    make_job,
    model_config,
    random_split,
    search,
    sentences,
    state_of,
    use_references,
    without_kernels,
)

UNK = 3


def repeats(tokens, size):
    """Return whether the last n-gram has occurred before."""
    return size and any(tokens[n : n + size] == tokens[-size:] for n in range(len(tokens) - size))


def plain_search(oracle, source, limit, config, prompt=(EOS,), ends=(EOS,)):
    alive, finished = [(0.0, [])], []
    for step in range(limit + 1):
        prefixes = [[*prompt, *tokens] for _, tokens in alive]
        rows = oracle.log_probs([source] * len(alive), prefixes)[:, -1].tolist()
        candidates = [
            (score + log_prob - config.unkpen * (token == UNK), [*tokens, token])
            for (score, tokens), row in zip(alive, rows, strict=True)
            for token, log_prob in enumerate(row)
            if (token in ends if step == limit else token != PAD)
            and not (token in ends and step < min(config.min_len, limit))
            and (
                step == limit or not repeats([*prompt, *tokens, token], config.no_repeat_ngram_size)
            )
        ]
        candidates.sort(reverse=True)
        finished += [
            (score / len(tokens) ** config.lenpen, tokens)
            for score, tokens in candidates[: config.beam]
            if tokens[-1] in ends
        ]
        if len(finished) >= config.beam:
            break
        alive = [each for each in candidates if each[1][-1] not in ends][: config.beam]
    return max(finished)


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_each_sentence_gets_its_own_best_hypothesis_on_any_split(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    pre_norm = bool(seed % 2)
    model = model_config(encoder_normalize_before=pre_norm, decoder_normalize_before=pre_norm)
    if seed % 3:  # The logits come a few sentences at a time.
        monkeypatch.setattr(probabilities, "LOGITS_AT_ONCE", {"cpu": 0})
        monkeypatch.setattr(probabilities, "_MAX_LOGITS", 0)
        monkeypatch.setattr(probabilities, "_MIN_ROWS", 4)
    if seed % 5 == 0 or seed == 7:
        [without_kernels, use_references][seed % 2](monkeypatch)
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


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_prompts_of_any_lengths_are_continued_until_any_end_token(seed, monkeypatch):
    rng, model, ends = np.random.default_rng(seed), model_config(), (EOS, 7, 8)
    if seed % 2:
        without_kernels(monkeypatch)
    config = GenerationConfig(beam=1 + seed % 3, min_len=seed % 3, no_repeat_ngram_size=seed // 2)
    sources, limits = sentences(rng, rng.integers(2, 9, 6)), rng.integers(1, 14, 6).tolist()
    prompts = [
        [EOS, *rng.integers(9, 14, n).tolist()] for n in rng.permutation([0, 0, 1, 3, 8, 60])
    ]
    options = {
        "batch": 4,
        "vocabulary": replace(VOCABULARY, other_ends=ends[1:]),
        "prompts": prompts,
    }
    with closing(StreamsEngine(make_job(model, *random_split(rng, 8), seed=seed))) as engine:
        state = state_of(engine)
        state["model/output.weight"][7] = -state["model/output.weight"][8]  # So that one is likely.
        state["model/output.weight"][[7, 8]] *= 2
        load(engine, state)
        oracle, best = Oracle(model, state), search(engine, sources, limits, config, **options)
    for source, limit, prompt, hypothesis in zip(sources, limits, prompts, best, strict=True):
        score, tokens = plain_search(oracle, source, limit, config, prompt, ends)
        assert hypothesis == (tokens, pytest.approx(score, rel=1e-4))
    assert {hypothesis.tokens[-1] for hypothesis in best} - {EOS}


def test_a_search_past_its_room_gives_sentences_up_and_caches_grow_in_blocks(monkeypatch):
    sources, config = sentences(np.random.default_rng(0), [5] * 16), GenerationConfig(min_len=99)
    append, sizes = SelfAttentionCache.append, {}

    def watched(cache, *arguments):
        append(cache, *arguments)
        sizes[cache.table] = len(cache.table)

    with closing(StreamsEngine(make_job(model_config(layers=1)))) as engine:
        expected = search(engine, sources, [60] * 16, config)
        monkeypatch.setattr(SelfAttentionCache, "append", watched)
        found = search(engine, sources, [60] * 16, config, room=16 * 5 * 16)
    assert [h and h.tokens for h in found] == [h.tokens for h in expected[:4]] + [None] * 12
    assert 1 < len(sizes) <= 9 and max(sizes.values()) < 1.1 * 16 * 5 * 16


@given(length=st.integers(1, 700), multiple=st.sampled_from([1, 8, 64]), count=st.integers(1, 12))
def test_the_quick_top_is_torchs(length, multiple, count):
    generator = torch.Generator().manual_seed(length)
    values = torch.randn(3, length * multiple, generator=generator)
    count = min(count, values.shape[1])
    best, places = grouped_topk(values, count)
    assert best.equal(values.topk(count).values) and values.gather(1, places).equal(best)
