"""A decoder-only model's generation config, and its search beside transformers' `generate`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from pipetrain.inference.beam import BeamSearch
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.inference.settings import decoding_config
from pipetrain.interop.huggingface.settings import read_settings
from pipetrain.schema import Config, GenerationConfig
from tests.decoder_only.test_families import running
from tests.decoders import VOCAB, OriginalDecoder, random_pairs, save_decoder
from tests.tiny import VOCABULARY

LLAMA = {"model_type": "llama", "vocab_size": VOCAB, "eos_token_id": 2}
CHAT = {
    **{"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
    **{"cache_implementation": "hybrid", "max_length": 4096, "repetition_penalty": 1.05},
    **{"eos_token_id": [9, 2, 9999], "pad_token_id": -1},
}


@pytest.mark.parametrize("seed", range(8))
def test_a_models_own_search_settings(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def any_of(*values):
        return values[rng.integers(len(values))]

    ends = [2, *map(int, rng.choice(range(3, VOCAB), 12, replace=False))]
    generation = {
        "eos_token_id": ends,
        "pad_token_id": any_of(0, 2),
        "max_new_tokens": 9,
        "min_new_tokens": any_of(None, 2),
        "repetition_penalty": [1.6, 0.7, None, 1.3][seed // 2],
        "no_repeat_ngram_size": any_of(0, 1, 2),
    }
    if seed % 2:
        generation |= {"num_beams": any_of(2, 4), "length_penalty": any_of(0.6, 1.0, 2.0)}
        generation["early_stopping"] = any_of(True, False, "never")
    folder = save_decoder("qwen3", tmp_path, generation=generation)
    original, (prompts, _) = OriginalDecoder(folder), random_pairs(seed, 8, longest=40)
    with running(folder, "two") as (task, engine):
        generator = SequenceGenerator(task, engine)
        results = generator.search(prompts)
    tokens = [ranked[0].tokens for ranked in results]
    assert tokens == list(map(original.generate, prompts))
    assert list(map(generator.is_cut, prompts, results)) == [row[-1] not in ends for row in tokens]


@pytest.mark.parametrize("members", [(), (2,)])
def test_sampling_penalises_the_logits_of_a_model_or_an_ensemble(members):
    vocab, prompts = VOCABULARY.target.size, [[5, 6, 6, 7], [8]]
    logits = 3 * torch.randn(*members, 2, vocab, generator=torch.Generator().manual_seed(0))
    penalize = RepetitionPenaltyLogitsProcessor(1.7)
    expected = logits.clone()
    for row, prompt in enumerate(prompts):
        for scores in expected.view(-1, 2, vocab)[:, row, None]:
            scores.copy_(penalize(torch.tensor([prompt]), scores))

    def first_step(config, values, seed):
        search = BeamSearch(config, VOCABULARY, [9, 9], np.inf, "cpu", [seed, seed + 99], prompts)
        choice = search.advance(lambda rows: values[..., rows, :].clone())
        return choice.tokens.tolist(), search._scores.ravel().tolist()

    plain = GenerationConfig(beam=1, sampling=True, temperature=2.0)
    for seed in range(10):
        penalized = first_step(replace(plain, repetition_penalty=1.7), logits, seed)
        assert penalized == first_step(plain, expected, seed) != first_step(plain, logits, seed)


def test_a_chat_models_settings_give_a_greedy_search_with_a_limit_that_follows_the_source():
    config, tokens = read_settings("model", LLAMA, CHAT, None)
    assert config.generation == GenerationConfig(
        beam=1, min_len=0, max_len_a=4, max_len_b=128, repetition_penalty=1.05
    )
    assert (tokens.end, tokens.other_ends, tokens.pad) == (9, (2,), 9)

    asked = Config(generation=GenerationConfig(max_len_b=20))
    search = decoding_config(asked, {"generation.max_len_b"}, [config], True).generation
    assert (search.max_len_a, search.max_len_b) == (0, 20)
