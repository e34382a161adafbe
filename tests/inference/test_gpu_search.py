"""Searches on a GPU give the CPU's results, and wait for the device once for each token."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipetrain import Translator
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.inference.beam import BeamSearch
from pipetrain.inference.forced import Scorer
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.models.task import Task
from pipetrain.schema import Config, GenerationConfig
from tests import simulator
from tests.oracle import EOS
from tests.simulator.counts import counting
from tests.tiny import VOCAB, VOCABULARY, load, make_job, model_config, search, sentences, state_of

pytestmark = pytest.mark.gpu

MODEL = model_config()
SOURCES = sentences(np.random.default_rng(0), [3, 9, 5, 12, 4, 7])
SEARCHES = {
    "beam": {"beam": 4},
    "greedy": {"beam": 1},
    "rules": {"beam": 3, "no_repeat_ngram_size": 2, "min_len": 4, "unkpen": 1.0},
    "penalised beam": {"beam": 3, "repetition_penalty": 0.9},
    "penalised greedy": {"beam": 1, "repetition_penalty": 1.3},
    "sampling": {"sampling": True, "nbest": 2, "temperature": 1.5},
    "top-k": {"sampling": True, "sampling_topk": 5},
    "nucleus": {"sampling": True, "sampling_topp": 0.99, "temperature": 3.0},
}


@contextmanager
def engine_on(*devices, balance=None, model=MODEL, **options):
    """Its hypotheses end at different steps."""
    with closing(StreamsEngine(make_job(model, balance, devices, **options))) as engine:
        state = state_of(engine)
        state["model/output.weight"][EOS] *= 2
        load(engine, state)
        yield engine


@pytest.fixture(scope="module")
def engines():
    with engine_on("cpu") as on_cpu, engine_on("cuda:0") as on_gpu:
        search(on_gpu, SOURCES, [1] * len(SOURCES))  # Makes the tables of positions.
        yield on_cpu, on_gpu


def task_with(**generation):
    words = Dictionary((f"w{number}", 1) for number in range(VOCAB - 4))
    config = Config(
        model=MODEL, generation=GenerationConfig(max_len_a=1, max_len_b=6, **generation)
    )
    return Task(config, SubwordTokenizer("de", "en", words, words))


@contextmanager
def one_wait_a_step(monkeypatch):
    """Only the simulator can count the waits."""
    if not simulator.is_active():
        yield
        return
    advance, steps = BeamSearch.advance, []
    with monkeypatch.context() as patch, counting() as counts:
        patch.setattr(BeamSearch, "advance", lambda *args: (steps.append(1), advance(*args))[1])
        yield
    assert counts.host_waits.total() == len(steps) > 1, counts.host_waits


@pytest.mark.parametrize("name", SEARCHES)
def test_every_search_has_the_cpus_hypotheses_and_one_wait_a_step(name, engines, monkeypatch):
    on_cpu, on_gpu = (SequenceGenerator(task_with(**SEARCHES[name]), each) for each in engines)
    expected = [hypothesis for ranked in on_cpu.search(SOURCES) for hypothesis in ranked]
    with one_wait_a_step(monkeypatch):
        found = [hypothesis for ranked in on_gpu.search(SOURCES) for hypothesis in ranked]
    assert [h.tokens for h in found] == [h.tokens for h in expected]
    assert len({len(h.tokens) for h in found}) > 1
    for one, other in zip(found, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


def test_unequal_prompts_on_two_lanes(engines):
    prompts = [[EOS, *range(9, 9 + length)] for length in (0, 3, 1, 11, 0, 2)]
    request = SOURCES, [9, 2, 12, 5, 7, 3], GenerationConfig(beam=3), 4
    options = {"vocabulary": replace(VOCABULARY, other_ends=(7,)), "prompts": prompts}
    expected = search(engines[0], *request, **options)
    with engine_on("cuda:0", "cpu", "cuda:0", balance=[3, 3, 2]) as engine:
        found = search(engine, *request, **options)
    assert found == [(best.tokens, pytest.approx(best.score, rel=1e-4)) for best in expected]


@pytest.mark.simulated
def test_scoring_waits_once_for_a_batch(engines):
    on_cpu, on_gpu = (Scorer(task_with(), engine) for engine in engines)
    with counting() as counts:
        found = on_gpu.score(SOURCES, SOURCES[::-1])
    assert found == [pytest.approx(row, abs=1e-4) for row in on_cpu.score(SOURCES, SOURCES[::-1])]
    assert counts.host_waits.total() == 1


@pytest.mark.simulated
def test_a_layer_adds_no_launch_for_a_mask_or_for_the_sources_keys():
    def launches(layers):
        """Return those of four steps in which no cache grows and no sentence ends."""
        sizes = {"decoder_layers": layers, "decoder_attention_heads": 1}
        with engine_on("cuda:0", model=replace(MODEL, **sizes), dtype=torch.bfloat16) as engine:
            runs = []
            for limit in (1, 2, 6):
                with counting() as counts:
                    search(engine, SOURCES, [limit] * len(SOURCES), GenerationConfig(min_len=9))
                runs.append(counts.launches)
        return runs[2] - runs[1]

    added = launches(2) - launches(1)
    # Six products with three casts, three sums and norms, two attentions, the activation, and the
    # self-attention cache's write and gather.
    assert 0 < added.total() <= 4 * 20, added


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart", "marian", "nllb"])
def test_a_pretrained_models_rules(kind, tmp_path, monkeypatch):
    from tests.pretrained.made_up import lines, save_model

    options = {"source_lang": "de", "target_lang": "en", "beam": 3, "max_len_a": 1, "max_len_b": 4}
    options |= {"no_repeat_ngram_size": 2, "min_len": 3}
    folder = save_model(kind, tmp_path / "model")
    with Translator(folder, cpu=True, **options) as on_cpu, Translator(folder, **options) as on_gpu:
        on_gpu.translate(lines(1))
        with one_wait_a_step(monkeypatch):
            found = on_gpu.translate(lines(6))
        assert found == on_cpu.translate(lines(6))
