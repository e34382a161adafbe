"""The built-in engine against the unsplit model."""

import threading
import traceback
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import RunError
from pipetrain.models.pairs import Pairs
from pipetrain.runtime.job import Chunk
from tests.oracle import Oracle
from tests.tiny import (
    SMOOTHING,
    as_batch,
    assert_matches_oracle,
    curve,
    gradients_of,
    make_job,
    model_config,
    modules_of,
    random_pairs,
    random_split,
    sentences,
    state_of,
    step,
)

DROPOUTS = {"dropout": 0.3, "attention_dropout": 0.2, "activation_dropout": 0.1}


def start(*args, **options):
    return closing(StreamsEngine(make_job(*args, **options)))


@pytest.mark.parametrize("seed", range(40))
def test_any_split_gives_the_unsplit_gradients(seed):
    rng = np.random.default_rng(seed)
    sharing = rng.choice(["none", "decoder", "all"])
    config = model_config(
        encoder_normalize_before=rng.random() < 0.5,
        decoder_normalize_before=rng.random() < 0.5,
        share_decoder_input_output_embed=sharing == "decoder",
        share_all_embeddings=sharing == "all",
        decoder_embed_dim=16 if sharing == "all" else int(rng.choice([12, 16])),
        activation_fn=rng.choice(["relu", "gelu"]),
    )
    schedule = rng.choice(["1f1b", "gpipe", "zero_bubble"])
    recompute = rng.choice(["never", "except_last", "always"])
    with start(config, *random_split(rng, 8), schedule=schedule, recompute=recompute) as engine:
        batches = [random_pairs(rng, rng.integers(1, 12)) for _ in range(rng.integers(1, 3))]
        assert_matches_oracle(engine, config, batches, chunks=rng.integers(1, 9))


def test_shapes_may_change_and_validation_may_come_between():
    rng, config = np.random.default_rng(0), model_config()
    with start(config, [3, 3, 2], [0, 1, 0]) as engine:
        for count, length in [(7, 5), (3, 41), (64, 2)]:
            batch = sentences(rng, [length] * count), sentences(rng, [length] * count)
            assert_matches_oracle(engine, config, [batch], chunks=4)
            valid = random_pairs(rng, 11, longest=17)
            loss, _ = Oracle(config, state_of(engine)).loss(*valid, SMOOTHING)
            assert engine.evaluate([as_batch(valid, 3)])["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("count", "chunks"), [(8, 3), (2, 16), (5, 2)])
def test_no_sentence_is_lost_or_repeated(count, chunks):
    config = model_config(layers=6, share_decoder_input_output_embed=True)
    with start(config, [1, 3, 5, 3, 3, 1], [0, 1, 0, 2, 3, 0]) as engine:
        assert_matches_oracle(
            engine, config, [random_pairs(np.random.default_rng(1), count)], chunks
        )


@pytest.mark.parametrize("chunks", [1, 4, 16])
@pytest.mark.parametrize("frequency", [1, 2])
def test_a_token_weighs_the_same_in_a_small_and_a_large_chunk(chunks, frequency):
    rng, config = np.random.default_rng(2), model_config()
    sources, targets = sentences(rng, [3, 9]), sentences(rng, [2, 200])
    batches = [(sources[i::frequency], targets[i::frequency]) for i in range(frequency)]
    with start(config, [4, 4], [0, 1]) as engine:
        assert_matches_oracle(engine, config, batches, chunks)


def test_a_clipped_update_is_the_unsplit_one_and_tied_copies_stay_identical():
    config = model_config(share_all_embeddings=True)
    pairs = random_pairs(np.random.default_rng(3), 9)
    with start(config, [2, 2, 2, 2], [0, 1, 2, 3]) as engine:
        oracle = Oracle(config, state_of(engine))
        moments = dict.fromkeys(oracle.weights, (0.0, 0.0))
        for t in (1, 2, 3):
            norm = engine.accumulate([as_batch(pairs, 3)]).squared_norm ** 0.5
            engine.step(step(t, divisor=norm / 0.1))
            oracle.loss(*pairs, SMOOTHING)
            torch.nn.utils.clip_grad_norm_(oracle.weights.values(), 0.1)
            for name, weight in oracle.weights.items():
                m, v = moments[name]
                m, v = moments[name] = 0.9 * m + 0.1 * weight.grad, 0.98 * v + 0.02 * weight.grad**2
                size = 0.01 * (1 - 0.98**t) ** 0.5 / (1 - 0.9**t)
                weight.data.mul_(1 - 0.01 * 0.01).sub_(size * m / (v.sqrt() + 1e-4))
        actual = Oracle(config, state_of(engine)).weights
        torch.testing.assert_close(actual, oracle.weights, rtol=0, atol=2e-6)
        copies = [
            modules_of(engine)[name].weight
            for name in ("source_embedding", "target_embedding", "output")
        ]
        assert len({copy.data_ptr() for copy in copies}) == 3
        assert torch.equal(copies[0], copies[1]) and torch.equal(copies[0], copies[2])


@pytest.mark.parametrize("seed", range(8))
def test_with_dropout_every_split_gives_the_same_curve(seed):
    rng = np.random.default_rng(seed)
    config = model_config(share_all_embeddings=True, **DROPOUTS)
    options = {
        "schedule": ["1f1b", "gpipe", "zero_bubble"][seed // 3],
        "recompute": ["never", "except_last", "always"][seed % 3],
    }
    with start(config) as whole, start(config, *random_split(rng, 8, 2), **options) as split:
        assert curve(split) == pytest.approx(curve(whole), rel=1e-5)


@pytest.mark.parametrize("kind", DROPOUTS)
def test_each_dropout_acts_in_training_only(kind):
    batches = [as_batch(random_pairs(np.random.default_rng(0), 6), 2)]
    with start(model_config()) as plain, start(model_config(**{kind: 0.3})) as dropped:
        assert dropped.evaluate(batches) == plain.evaluate(batches)
        assert dropped.accumulate(batches).results != plain.accumulate(batches).results


def test_the_explicit_attention_of_attention_dropout_is_the_same_attention():
    config = model_config(attention_dropout=2**-16)
    with start(config) as engine:
        pairs = random_pairs(np.random.default_rng(0), 4, longest=5)
        engine.accumulate([as_batch(pairs, 1)])
        actual = {name: gradient.double() for name, gradient in gradients_of(engine).items()}
        oracle = Oracle(config, state_of(engine))
    oracle.loss(*pairs, SMOOTHING)
    torch.testing.assert_close(actual, oracle.gradients(), rtol=1e-3, atol=1e-3)


def test_random_shapes_on_random_placements_do_not_deadlock():
    rng, config = np.random.default_rng(4), model_config(layers=1, share_all_embeddings=True)
    for index in range(20):
        schedule = ["1f1b", "gpipe", "zero_bubble"][index % 3]
        with start(config, *random_split(rng, 6, 2), schedule=schedule, timeout=20) as engine:
            for _ in range(10):
                batch = as_batch(random_pairs(rng, rng.integers(1, 9), 20), rng.integers(1, 9))
                assert np.isfinite(engine.accumulate([batch]).results["loss"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lower_precision_is_near_full_precision_but_not_it(dtype):
    config = model_config(**DROPOUTS)
    batches = [as_batch(random_pairs(np.random.default_rng(0), 6), 2)]
    with start(config) as full, start(config, [5, 3], [0, 1], dtype=dtype) as lower:
        exact, rough = full.accumulate(batches), lower.accumulate(batches, loss_weight=8.0)
    assert rough.results != exact.results
    assert rough.results == pytest.approx(exact.results, rel=1e-2)
    assert rough.squared_norm == pytest.approx(64 * exact.squared_norm, rel=5e-2)


def test_recomputation_repeats_the_forward_passes_that_it_says():
    for mode, expected in [("never", 4), ("except_last", 7), ("always", 8)]:
        with start(model_config(), [4, 4], [0, 1], recompute=mode) as engine:
            calls = []
            modules_of(engine)["encoder.0"].register_forward_hook(lambda *_, c=calls: c.append(1))
            engine.accumulate([as_batch(random_pairs(np.random.default_rng(0), 8), 4)])
            assert len(calls) == expected


def test_lanes_run_at_the_same_time():
    """Lane 0 in chunk 1 and lane 1 in chunk 0 each wait for the other."""
    meeting = threading.Barrier(2, timeout=20)
    pairs = [Pairs(*random_pairs(np.random.default_rng(0), n), 2) for n in (1, 2)]

    def meet_in(count):
        def hook(module, args):
            if len(args[0].data.source.lengths) == count:
                meeting.wait()

        return hook

    with start(model_config(), [4, 4], [0, 1]) as engine:
        modules_of(engine)["encoder.0"].register_forward_pre_hook(meet_in(2))
        modules_of(engine)["decoder.0"].register_forward_pre_hook(meet_in(1))
        engine.accumulate([[Chunk(data) for data in pairs]])
    assert not meeting.broken


def fail_in(block, action, **options):
    with start(model_config(), [2, 4, 2], [0, 1, 2], **options) as engine:
        modules_of(engine)[block].register_forward_pre_hook(lambda *_: action())
        engine.accumulate([as_batch(random_pairs(np.random.default_rng(0), 8), 4)])


@pytest.mark.parametrize(("block", "stage"), [("encoder.0", 0), ("decoder.0", 1), ("output", 2)])
def test_a_failure_surfaces_with_its_traceback_and_its_stage(block, stage):
    def the_faulty_line():
        raise ZeroDivisionError

    before = threading.active_count()
    with pytest.raises(ZeroDivisionError) as caught:
        fail_in(block, the_faulty_line)
    shown = "".join(traceback.format_exception(caught.value))
    assert "the_faulty_line" in shown and f"stage {stage} " in shown
    assert threading.active_count() == before


def test_running_out_of_memory_names_the_stage_and_the_remedies():
    with pytest.raises(RunError, match=r"(?s)stage 1 .* out of memory.*--pipeline-chunks"):
        fail_in("decoder.0", lambda: torch.empty(1 << 55))


def test_a_frozen_lane_is_named():
    thaw = threading.Event()
    with pytest.raises(RunError, match=r"^cpu:1 made no progress"):
        fail_in("decoder.0", lambda: thaw.wait() and None, timeout=1)
    thaw.set()


def test_first_weights_depend_on_the_seed_and_not_on_the_split():
    job = make_job(model_config(share_all_embeddings=True))
    with (
        closing(StreamsEngine(job)) as whole,
        closing(StreamsEngine(replace(job, seed=2))) as other,
        start(model_config(share_all_embeddings=True), [1, 4, 3], [2, 1, 0]) as split,
    ):
        torch.testing.assert_close(state_of(split), state_of(whole), rtol=0, atol=0)
        key = "model/encoder.0.attention.qkv.weight"
        assert not torch.equal(state_of(other)[key], state_of(whole)[key])
