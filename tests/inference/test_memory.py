"""Decoding holds 16-bit weights once, fits its batches into a GPU, and takes what `plan` says."""

import gc
import json
from contextlib import closing

import numpy as np
import pytest
import torch

from pipetrain import Translator
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.loading.models import open_model
from pipetrain.models.layers.output import Output
from tests.command import in_process
from tests.simulator.counts import counting
from tests.tiny import as_batch, load, make_job, model_config, random_pairs, search, state_of, step
from tests.toy import TOY

WIDE = [
    f"--{side}-{size}"
    for side in ("encoder", "decoder")
    for size in ("embed-dim=128", "ffn-embed-dim=512", "layers=2")
]
LINE = "a b c d e f g h a b c"  # With its end, 12 tokens.
ENDLESS = ["--min-len", 20, "--max-len-a", 0, "--max-len-b", 20]


@pytest.fixture(scope="module")
def wide(toy, tmp_path_factory):
    """Return an untrained run with tied tables, whose matrices outweigh all else."""
    folder = tmp_path_factory.mktemp("wide")
    brief = ["--max-update", 1, "--lr", 1e-9, "--disable-validation", "--no-save-optimizer-state"]
    in_process("train", toy, *TOY, *WIDE, *brief, "--save-dir", folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(f"{LINE}\n" * 24)
    return tmp_path / "text"


def weight_count(run):
    specs = open_model(run).weights_to_use(str(run), False).specs
    return sum(int(np.prod(spec.shape)) for spec in specs.values())


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated(0)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_weight_takes_two_bytes_from_loading_on(precision, wide, toy, tmp_path):
    tuning = ["--finetune-from-model", wide, "--lora-rank", 2, "--max-update", 1, "--cpu"]
    in_process("train", toy, *tuning, "--disable-validation", "--save-dir", tmp_path / "lora")
    options = {precision: True, "beam": 1, "max_len_b": 2}
    with Translator(wide, **options):  # The first engine of a process checks the fast forms.
        pass
    before = allocated()
    with counting() as loading:
        translator = Translator(f"{wide}:{tmp_path / 'lora'}", **options)
    with translator:
        translator.translate([LINE])
        translator.score([LINE], [LINE])
        held = allocated() - before
    weights, sinusoids = 2 * weight_count(wide), 4 * 1024 * 128 * 4
    assert 2 * weights < loading.peak_bytes["cuda:0"] - before < 2.05 * weights
    assert held - sinusoids < 2.05 * weights
    assert allocated() == before


def test_rounded_weights_score_as_those_in_fp32_do(toy_run, toy):
    sources, targets = ((toy / f"test.{lang}").read_text().splitlines() for lang in ("de", "en"))
    with Translator(toy_run, cpu=True) as exact, Translator(toy_run, cpu=True, bf16=True) as half:
        expected = exact.score(sources, targets)
        assert expected != half.score(sources, targets) == pytest.approx(expected, abs=0.2)


def planned(run, *flags):
    command = ["plan", "--path", run, "--sentence-length", 12, "--json"]
    return json.loads(in_process(*command, *flags).stdout)


def translated(run, text, *flags):
    """Return the output, and the most bytes that the command held on each GPU."""
    before = allocated()
    with counting() as counts:
        output = in_process("translate", "--path", run, "--input", text, *flags).stdout
    return output, counts.peak_bytes["cuda:0"] - before


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("flags", "slack"),
    # The plan does not count on a beam's hypotheses sharing tokens.
    [
        pytest.param(["--beam", 1], 1.15, marks=pytest.mark.slow),
        (["--beam", 1, "--bf16"], 1.15),
        pytest.param(["--beam", 4, "--bf16"], 1.5, marks=pytest.mark.slow),
    ],
)
def test_the_plan_bounds_the_peak_closely(flags, slack, wide, text):
    flags = [*flags, *ENDLESS, "--batch-size", 24]
    plan, (_, peak) = planned(wide, *flags), translated(wide, text, *flags)
    (lane,), sinusoids = plan["lanes"], 2 * 1024 * 128 * 4
    assert plan["sentences"] == 24 and lane["cache_bytes"] > lane["weight_bytes"] / 3
    assert peak - sinusoids <= lane["peak_bytes"] < slack * (peak - sinusoids)


@pytest.mark.gpu
@pytest.mark.simulated
def test_batches_shrink_to_the_memory_that_other_programs_leave(wide, text, monkeypatch):
    flags = ["--beam", 4, *ENDLESS]
    expected, unlimited = translated(wide, text, *flags)
    left, before = int(0.8 * unlimited), allocated()

    def mem_get_info(device):
        return left + before - torch.cuda.memory_allocated(0), 16 << 30

    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    output, peak = translated(wide, text, *flags)
    assert output == expected and peak < left


def test_batches_that_run_out_of_memory_all_the_same_are_halved(toy, toy_run, monkeypatch):
    command = ["translate", "--path", toy_run, "--input", toy / "train.de", "--cpu", "--beam", 2]
    expected, step, most = in_process(*command).stdout, Output.step, 20

    def limited(output, context, x):
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(output, context, x)

    monkeypatch.setattr(Output, "step", limited)
    done = in_process(*command)
    assert done.stdout == expected and "ran out of memory, so batches now" in done.stderr
    most = 1
    done = in_process(*command, status=1)
    assert "in decoding one sentence" in done.stderr and "--beam" in done.stderr


def test_validation_casts_the_weights_once_and_sees_every_change():
    pairs = random_pairs(np.random.default_rng(0), 4)
    job, batches = make_job(model_config(), dtype=torch.bfloat16), [as_batch(pairs, 1)]

    def casts():
        return list(engine.workers[0]._inference_context.casts.values())

    def loss_of_a_new_engine():
        with closing(StreamsEngine(job)) as other:
            load(other, state_of(engine))
            return other.evaluate(batches)

    with closing(StreamsEngine(job)) as engine:
        initial, first = state_of(engine), engine.evaluate(batches)
        made = casts()
        engine.evaluate(batches)
        search(engine, pairs[0], [2] * 4)
        assert made and list(map(id, casts())) == list(map(id, made))
        engine.accumulate(batches)
        assert not casts()
        engine.evaluate(batches)
        engine.step(step())
        assert first != engine.evaluate(batches) == loss_of_a_new_engine()
        load(engine, initial)
        assert engine.evaluate(batches) == first
