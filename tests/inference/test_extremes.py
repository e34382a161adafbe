"""Numbers at and past the ends of their range give the right result or an error."""

import math
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.inference.beam import BeamSearch
from pipetrain.models.layers.output import Output
from pipetrain.runtime.worker import Worker
from pipetrain.schema import GenerationConfig
from tests.command import in_process, metrics, pipetrain
from tests.fairseq.parity import FIXTURES
from tests.tiny import load, make_job, model_config, search, sentences, state_of

DATA = FIXTURES / "separate"
COMMANDS = {
    "translate": ["translate", DATA, "--input", FIXTURES / "test.de", "--cpu"],
    "evaluate": ["evaluate", DATA, "--cpu"],
}


@pytest.mark.parametrize("lenpen", [300, -60, -300])
def test_any_length_penalty_picks_the_hypothesis_that_exact_numbers_would(lenpen, monkeypatch):
    finish, ended = BeamSearch._finish, []

    def watched(search, rows, scores, parents, tokens):
        length = search._generated + 1
        for total, parent in zip(scores.tolist(), parents, strict=True):
            score = Fraction(total) / Fraction(length) ** lenpen
            ended.append((score, [*search._history[parent, 1:].tolist(), 2]))
        finish(search, rows, scores, parents, tokens)

    monkeypatch.setattr(BeamSearch, "_finish", watched)
    config, lengths = GenerationConfig(lenpen=lenpen, min_len=12), set()
    with closing(StreamsEngine(make_job(model_config(layers=1)))) as engine:
        state = state_of(engine)
        state["model/output.weight"][2] *= 3
        load(engine, state)
        for source in sentences(np.random.default_rng(0), [3, 5, 8, 4]):
            ended.clear()
            (found,) = search(engine, [source], [30], config)
            assert found.tokens == max(ended)[1] and math.isfinite(found.score)
            lengths.add(len({len(tokens) for _, tokens in ended}))
    assert max(lengths) > 1


@pytest.mark.parametrize("lenpen", [300, -60])
def test_an_extreme_length_penalty_leaves_no_line_blank(lenpen):
    flags = ["--path", FIXTURES / "post_norm.pt", f"--lenpen={lenpen}"]
    lines = in_process(*COMMANDS["translate"], *flags).stdout.splitlines()
    assert len(lines) == 24 and all(lines)


def spoilt(folder, name, value, where=slice(None)):
    state = torch.load(FIXTURES / "unequal_untied.pt", weights_only=False)
    state["model"][name][where] = value
    torch.save(state, folder / "spoilt.pt")
    return folder / "spoilt.pt"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused_even_if_no_sentence_uses_it(
    command, value, tmp_path
):
    path = spoilt(tmp_path, "encoder.embed_tokens.weight", value, (0, 0))
    done = in_process(*COMMANDS[command], "--path", path, status=2)
    assert "not finite" in done.stderr and "source_embedding.weight" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("command", "backend"),
    [*((command, "streams") for command in COMMANDS), ("translate", "rpc"), ("evaluate", "native")],
)
@pytest.mark.slow
def test_every_backend_refuses_scores_that_are_not_finite(command, backend, tmp_path):
    path = spoilt(tmp_path, "decoder.layers.0.fc1.weight", 3e38)
    flags = ["--path", path, "--pipeline-backend", backend, "--pipeline-devices", "0,1"]
    run = in_process if backend == "streams" else pipetrain
    done = run(*COMMANDS[command], *flags, status=2)
    assert done.stderr.count("error: ") == 1 and "not finite" in done.stderr and not done.stdout


def test_scores_that_fail_late_are_an_error_but_only_a_warning_in_training(
    train, tmp_path, monkeypatch
):
    step = Output.step

    def failing(output, context, x):
        return step(
            output, context, x * (math.nan if getattr(context.data, "max_length", 1) == 2 else 1)
        )

    monkeypatch.setattr(Output, "step", failing)
    flags = ["--path", FIXTURES / "post_norm.pt", "--fp16"]
    assert "--bf16" in in_process(*COMMANDS["translate"], *flags, status=2).stderr
    assert "warning: the model gave scores" in train("--max-update", 1, "--eval-bleu")
    assert metrics(tmp_path / "run", "valid")[0]["bleu"] == 0
    assert (tmp_path / "run/checkpoint_last.safetensors").exists()


def test_many_lines_and_a_large_vocabulary_never_make_a_large_tensor(tmp_path, monkeypatch):
    words, step, sizes = 250_000, Output.step, []

    def watched(output, context, x):
        logits = step(output, context, x)
        return lambda rows: (sizes.append(len(x[rows])), logits(rows))[1]

    state = torch.load(FIXTURES / "post_norm.pt", weights_only=False)
    del state["last_optimizer_state"]
    table = torch.randn(words + 4, 16, generator=torch.Generator().manual_seed(0))
    state["model"].update(
        {f"decoder.{name}.weight": table for name in ("embed_tokens", "output_projection")}
    )
    torch.save(state, tmp_path / "large.pt")
    (tmp_path / "dict.de.txt").write_bytes((DATA / "dict.de.txt").read_bytes())
    (tmp_path / "dict.en.txt").write_text("".join(f"w{n} 1\n" for n in range(words)))
    (tmp_path / "input").write_text("der\n" * 100)
    monkeypatch.setattr(Output, "step", watched)
    flags = ["--path", tmp_path / "large.pt", "--input", tmp_path / "input", "--cpu"]
    short = ["--max-len-a", 0, "--max-len-b", 1, "--beam", 2]
    assert len(in_process("translate", tmp_path, *flags, *short).stdout.splitlines()) == 100
    assert sum(sizes) == 300 and max(sizes) <= 64


def test_memory_is_returned_after_decoding(monkeypatch):
    events, run = [], BeamSearch.advance
    monkeypatch.setattr(f"{Worker.__module__}.return_freed_memory", events.append)
    monkeypatch.setattr(BeamSearch, "advance", lambda *a: (events.append("step"), run(*a))[1])
    with closing(StreamsEngine(make_job(model_config(layers=1)))) as engine:
        search(engine, sentences(np.random.default_rng(0), [3]), [2])
    assert events[0] == events[-1] == "cpu" and set(events[1:-1]) == {"step"}
