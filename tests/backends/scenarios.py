"""What every backend must do, written so that one process or every rank of a team can run it.

Processes are slow to start, so the scenarios run in one go, and each records its own outcome.
test_parity.py turns each outcome into a test.
"""

import sys
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from pipetrain.backends import load_backend
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import UserError
from tests.backends.ranks_without_pickle import forbid_unpickling
from tests.oracle import Oracle
from tests.tiny import (
    SMOOTHING,
    as_batch,
    assert_matches_oracle,
    curve,
    freezing,
    job_of,
    load,
    make_job,
    model_config,
    modules_of,
    random_pairs,
    random_split,
    search,
    sentences,
    state_of,
)

RANKS = 4
SIX_LAYERS = model_config(layers=6, share_all_embeddings=True)
SIX_STAGES = make_job(SIX_LAYERS, [1, 3, 5, 3, 3, 1], [0, 1, 0, 2, 3, 0])
DROPOUT = model_config(
    share_all_embeddings=True, dropout=0.3, attention_dropout=0.2, activation_dropout=0.1
)
NEIGHBOURS = make_job(DROPOUT, [2, 1, 3, 2], [0, 0, 1, 1], schedule="gpipe", recompute="always")

FOR_ALL, FOR_NATIVE = {}, {}
PASSED = "passed"


def scenario(registry):
    """Return a decorator that files a scenario in `registry` under its name."""
    return lambda function: registry.setdefault(function.__name__, function)


class Harness:
    """Starts engines of one backend for the scenarios."""

    def __init__(self, backend, team, stack):
        self.backend, self.team, self._stack = backend, team, stack
        self._job = self._engine = self._first = None

    def start(self, job):
        """Start an engine. Under native, the ranks that its lanes leave over serve replicas."""
        replicas = getattr(self.team, "size", 0) // len(job.plan.places) or 1
        engine = self.backend.start(replace(job, replicas=replicas), self.team)
        return closing(engine)

    def engine(self, job):
        """Return an engine with its first weights, reusing the last one if it has this job."""
        if job is not self._job:
            self.close_engine()
            self._job, self._engine = job, self._stack.enter_context(self.start(job))
            self._first = state_of(self._engine)
        load(self._engine, self._first)
        return self._engine

    def close_engine(self):
        self._stack.close()
        self._job = None


def unsplit(config):
    return closing(StreamsEngine(make_job(config)))


@scenario(FOR_ALL)
def first_weights_are_the_unsplit_ones(harness):
    with unsplit(SIX_LAYERS) as whole:
        torch.testing.assert_close(
            state_of(harness.engine(SIX_STAGES)), state_of(whole), rtol=0, atol=0
        )


@scenario(FOR_ALL)
def uneven_chunks_and_fewer_chunks_than_stages(harness):
    engine, rng = harness.engine(SIX_STAGES), np.random.default_rng(0)
    for count, chunks in [(8, 3), (2, 16), (5, 1), (13, 8)]:
        assert_matches_oracle(engine, SIX_LAYERS, [random_pairs(rng, count)], chunks)


@scenario(FOR_ALL)
def changing_shapes_with_validation_between(harness):
    engine, rng = harness.engine(SIX_STAGES), np.random.default_rng(1)
    for count, length in [(7, 5), (3, 41), (24, 2)]:
        batch = sentences(rng, [length] * count), sentences(rng, [length] * count)
        assert_matches_oracle(engine, SIX_LAYERS, [batch], chunks=3)
        valid = random_pairs(rng, 4, longest=17)
        loss, _ = Oracle(SIX_LAYERS, state_of(engine)).loss(*valid, SMOOTHING)
        assert engine.evaluate([as_batch(valid, 3)])["loss"] == pytest.approx(loss, rel=1e-5)


@scenario(FOR_ALL)
def a_token_weighs_the_same_in_any_chunk_and_batch(harness):
    engine, rng = harness.engine(SIX_STAGES), np.random.default_rng(2)
    sources, targets = sentences(rng, [3, 9]), sentences(rng, [2, 200])
    for frequency in (1, 2):
        batches = [(sources[i::frequency], targets[i::frequency]) for i in range(frequency)]
        assert_matches_oracle(engine, SIX_LAYERS, batches, chunks=4)


@scenario(FOR_ALL)
def updates_follow_the_unsplit_ones(harness):
    engine = harness.engine(SIX_STAGES)
    with unsplit(SIX_LAYERS) as whole:
        assert curve(engine, updates=3) == pytest.approx(curve(whole, updates=3), rel=1e-5)


@scenario(FOR_ALL)
def translations_are_the_unsplit_ones_and_training_goes_on(harness):
    rng = np.random.default_rng(3)
    sources, limits = sentences(rng, rng.integers(2, 9, 23)), rng.integers(0, 12, 23).tolist()
    for job, config in [(NEIGHBOURS, DROPOUT), (SIX_STAGES, SIX_LAYERS)]:
        engine = harness.engine(job)
        with unsplit(config) as whole:
            for _ in range(2):
                assert curve(engine, updates=2) == pytest.approx(curve(whole, updates=2), rel=1e-5)
                expected = [
                    (h.tokens, pytest.approx(h.score, rel=1e-4))
                    for h in search(whole, sources, limits)
                ]
                assert search(engine, sources, limits, batch=2) == expected


@scenario(FOR_ALL)
def an_error_while_the_state_is_read_reaches_all_and_harms_nothing(harness):
    engine = harness.engine(SIX_STAGES)
    before = state_of(engine)
    with pytest.raises(ZeroDivisionError):
        engine.read_state(lambda state: len(state.read("model/decoder.5.attention.out.bias")) / 0)
    with pytest.raises(UserError, match=r"needs a tensor model/source_embedding\.weight"):
        load(engine, {})
    torch.testing.assert_close(state_of(engine), before, rtol=0, atol=0)


@scenario(FOR_ALL)
def parameters_are_counted_by_stage(harness):
    counts = harness.engine(SIX_STAGES).parameter_counts()
    with closing(StreamsEngine(SIX_STAGES)) as reference:
        assert counts == reference.parameter_counts()
    assert len(counts) == 6 and counts[0] == 40 * 16


@scenario(FOR_ALL)
def dropout_and_recomputation_give_the_unsplit_curve(harness):
    for batches in (1, 3):
        with unsplit(DROPOUT) as whole:
            expected = curve(whole, batches=batches)
        assert curve(harness.engine(NEIGHBOURS), batches=batches) == pytest.approx(
            expected, rel=1e-5
        )


@scenario(FOR_ALL)
def zero_bubble_in_a_v_gives_the_unsplit_curve(harness):
    engine = harness.engine(make_job(DROPOUT, [2, 2, 2, 2], [0, 1, 1, 0], schedule="zero_bubble"))
    with unsplit(DROPOUT) as whole:
        assert curve(engine, batches=3) == pytest.approx(curve(whole, batches=3), rel=1e-5)


@scenario(FOR_ALL)
def state_moves_both_ways_between_backends(harness):
    engine = harness.engine(NEIGHBOURS)
    with unsplit(DROPOUT) as whole:
        for saver, loader in [(engine, whole), (whole, engine)]:
            curve(saver, updates=2, chunks=2)
            load(loader, state_of(saver))
            torch.testing.assert_close(state_of(loader), state_of(saver), rtol=0, atol=0)
            assert curve(loader) == pytest.approx(curve(saver), rel=1e-5)


@scenario(FOR_NATIVE)
def any_split_with_any_replicas_gives_the_unsplit_gradients(harness):
    rng, tried = np.random.default_rng(0), []
    while len(tried) < 12:
        balance, devices = random_split(rng, 8)
        if len(set(devices)) != (1, 2, 4)[len(tried) % 3]:
            continue
        sharing = rng.choice(["none", "decoder", "all"])
        config = model_config(
            share_decoder_input_output_embed=sharing == "decoder",
            share_all_embeddings=sharing == "all",
            decoder_embed_dim=16 if sharing == "all" else 12,
        )
        options = {
            "schedule": rng.choice(["1f1b", "gpipe", "zero_bubble"]),
            "recompute": rng.choice(["never", "except_last", "always"]),
        }
        tried.append(devices)
        with harness.start(make_job(config, balance, devices, **options)) as engine:
            batches = [random_pairs(rng, rng.integers(1, 7)) for _ in range(rng.integers(1, 6))]
            assert_matches_oracle(engine, config, batches, chunks=int(rng.integers(1, 7)))
            expected = sum(Oracle(config, state_of(engine)).loss(*b, SMOOTHING)[0] for b in batches)
            loss = engine.evaluate([as_batch(batch, 2) for batch in batches])["loss"]
            assert loss == pytest.approx(expected, rel=1e-5)


@scenario(FOR_NATIVE)
def a_rank_holds_its_own_blocks_and_all_copies_stay_identical(harness):
    engine = harness.engine(NEIGHBOURS)
    with unsplit(DROPOUT) as whole:
        curve(whole)
        load(engine, state_of(whole))
    curve(engine, batches=3)
    weights = engine.worker.weights
    held = harness.team.gather((list(weights.modules), weights.tensors))
    assert held[0][0] == held[2][0] == ["source_embedding", "encoder.0", "encoder.1"]
    assert not set(held[0][0]) & set(held[1][0])
    for lane in (0, 1):
        torch.testing.assert_close(held[lane][1], held[lane + 2][1], rtol=0, atol=0)
    tied = [tensors["source_embedding.weight"] for _, tensors in held]
    assert torch.equal(tied[0], tied[1])


@scenario(FOR_NATIVE)
def groups_are_known_by_name(harness):
    groups = harness.engine(NEIGHBOURS).worker.groups
    sums = {name: torch.tensor([10.0**harness.team.rank]) for name in ("replicas", "tie/embedding")}
    for name, tensor in sums.items():
        groups[name].sum_(tensor)
    totals = harness.team.gather([int(tensor) for tensor in sums.values()])
    assert totals == [[101, 11], [1010, 11], [101, 1100], [1010, 1100]]
    with pytest.raises(LookupError, match="replicas, tie/embedding"):
        groups["replica"]


@scenario(FOR_NATIVE)
def lower_precision_and_a_loss_scale_equal_those_of_streams(harness):
    job = make_job(DROPOUT, [2, 3, 3], [0, 1, 0], dtype=torch.bfloat16)
    batches = [as_batch(random_pairs(np.random.default_rng(0), 6), 2)]
    with harness.start(job) as engine, closing(StreamsEngine(job)) as reference:
        totals, expected = engine.accumulate(batches, 8.0), reference.accumulate(batches, 8.0)
    assert totals.results == pytest.approx(expected.results, rel=1e-6)
    assert totals.squared_norm == pytest.approx(expected.squared_norm, rel=1e-5)


@scenario(FOR_NATIVE)
def every_replica_validates_with_the_weights_that_were_loaded_last(harness):
    job, rng = make_job(DROPOUT, [4, 4], [0, 1], dtype=torch.bfloat16), np.random.default_rng(0)
    batches = [as_batch(random_pairs(rng, 6), 1) for _ in range(2)]
    with harness.start(job) as engine, closing(StreamsEngine(job)) as reference:
        engine.evaluate(batches)
        doubled = {key: 2 * tensor for key, tensor in state_of(reference).items()}
        load(engine, doubled)
        load(reference, doubled)
        assert engine.evaluate(batches) == pytest.approx(reference.evaluate(batches), rel=1e-6)


@scenario(FOR_NATIVE)
def frozen_stages_and_bf16_values_are_as_on_streams(harness):
    frozen = {"source_embedding", "encoder.0", "target_embedding", "output"}
    blocks = partial(freezing, NEIGHBOURS.make_blocks, frozen)
    job = job_of(blocks, [1, 2, 2, 3], [0, 1, 2, 3], dtype=torch.bfloat16)
    with harness.start(job) as engine, closing(StreamsEngine(job)) as reference:
        arrived = set()
        for modules in engine.worker.weights.modules, modules_of(reference):
            if "encoder.1" in modules:
                modules["encoder.1"].register_forward_hook(lambda *call: call[2].bfloat16())
        if norm := engine.worker.weights.modules.get("encoder_norm"):
            norm.register_forward_pre_hook(lambda _, args: arrived.add(args[1].dtype))
        assert curve(engine) == pytest.approx(curve(reference), rel=1e-3)
        assert harness.team.gather(arrived)[2] == {torch.bfloat16}


@scenario(FOR_NATIVE)
def impossible_jobs_are_refused_in_every_rank(harness):
    with pytest.raises(UserError, match=r"4 rank\(s\) were started, but 3 lane"):
        harness.start(make_job(DROPOUT, [3, 3, 2], [0, 1, 2]))
    blocks = [block._replace(shapes=None) for block in NEIGHBOURS.make_blocks()]
    with pytest.raises(UserError, match=r"encoder\.1 writes 'source'.*declares no shapes"):
        harness.start(replace(NEIGHBOURS, make_blocks=lambda: blocks))


@scenario(FOR_NATIVE)
def the_team_shares_decisions_errors_and_the_highest_value(harness):
    team = harness.team
    assert team.gather(team.run_on_leader(lambda: time.sleep(0.1) or team.rank + 7)) == [7] * RANKS
    assert team.highest(team.rank % 3) == 2
    with pytest.raises(ZeroDivisionError):
        team.run_on_leader(lambda: 1 / 0)


def run_scenarios(backend_name, folder, *names):
    """Run the named scenarios. Each rank writes PASSED or a traceback to `folder/NAME.RANK`."""
    backend = load_backend(backend_name)
    with backend.join(timeout=120) as team, ExitStack() as stack:
        harness = Harness(backend, team, stack)
        for name in names:
            try:
                (FOR_ALL | FOR_NATIVE)[name](harness)
                outcome = PASSED
            except (Exception, pytest.fail.Exception):
                outcome = traceback.format_exc()
            Path(folder, f"{name}.{getattr(team, 'rank', 0)}").write_text(outcome, "utf-8")
            if team.highest(int(outcome != PASSED)):
                harness.close_engine()  # The next scenario must not inherit a broken one.


if __name__ == "__main__":
    forbid_unpickling()
    run_scenarios(*sys.argv[1:])
