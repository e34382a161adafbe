"""Every pretrained family, split and unsplit, against transformers."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.loading.models import open_model
from pipetrain.models.task import Task
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.worker import Worker
from tests.pretrained.made_up import KINDS, LETTERS, Original, lines, save_model
from tests.tiny import gradients_of, job_of, step

every_kind = pytest.mark.parametrize("kind", KINDS)
SPLITS = {"unsplit": ([9], [0]), "split": ([2, 2, 2, 1, 2], [0, 1, 2, 3, 0])}


@contextmanager
def running(folder, split, smoothing=0.0, dtype=None, **decoding):
    checkpoint = open_model(folder)
    config = checkpoint.config
    config.optimization.label_smoothing = smoothing
    config.generation = replace(config.generation, **decoding)
    task = Task(config, checkpoint.tokenizer.with_languages("de", "en"))
    job = job_of(task.blocks, *SPLITS[split], starts_empty=True, thread_safe=True, dtype=dtype)
    with closing(StreamsEngine(job)) as engine:
        engine.load(checkpoint.tensors)
        yield task, engine


def batch_of(task, sources, targets, chunks=3):
    ids = [
        [*map(task.tokenizer.encode_source, sources)],
        [*map(task.tokenizer.encode_target, targets)],
    ]
    return [Chunk(pairs) for pairs in task.make_chunks(*ids, chunks)]


@every_kind
@pytest.mark.parametrize("split", SPLITS)
def test_the_loss_every_gradient_and_ten_updates(kind, split, saved, float64):
    original = Original(kind, saved(kind), torch.float64)
    theirs = dict(original.model.named_parameters(remove_duplicate=False))
    optimizer = torch.optim.AdamW(original.model.parameters(), 0.01, (0.9, 0.98), weight_decay=0.01)
    with running(saved(kind), split, smoothing=0.1) as (task, engine):
        for number in range(1, 11):
            pairs = lines(7, number), lines(7, -number - 99)
            optimizer.zero_grad()
            (loss := original.loss(*pairs, smoothing=0.1)).backward()
            found = engine.accumulate([batch_of(task, *pairs)]).results["loss"]
            assert found == pytest.approx(loss.item(), rel=1e-5)
            if number == 1:
                gradients, names = gradients_of(engine), task.family.weight_names()
                expected = {
                    name: torch.cat([theirs[p].grad for p in names[name]]) for name in gradients
                }
                torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-5)
                trained = [weight for weight in original.model.parameters() if weight.requires_grad]
                assert sum(map(torch.numel, gradients.values())) == sum(map(torch.numel, trained))
                engine.call(Worker.reset_optimizer_state, {})
                engine.accumulate([batch_of(task, *pairs)])
            engine.step(step(number))
            optimizer.param_groups[0]["eps"] = (
                1e-4 / (1 - 0.98**number) ** 0.5
            )  # As fairseq has it.
            optimizer.step()


def line_of(tokenizer, tokens):
    """Return a source line that has exactly so many tokens."""
    line, rng = "a", np.random.default_rng(tokens)
    while len(tokenizer.encode_source(line)) < tokens:
        longer = f"{line} {rng.choice([*LETTERS])}"
        line = longer if len(tokenizer.encode_source(longer)) <= tokens else line
    return line


@every_kind
@pytest.mark.parametrize(
    ("dtype", "loss_tolerance", "tolerance"),
    [(None, 1e-5, 2e-5), (torch.bfloat16, 5e-3, 0.1)],
    ids=["float32", "bfloat16"],
)
def test_gradients_in_the_kernels_precisions(kind, dtype, loss_tolerance, tolerance, tmp_path):
    """The longest source is short, just within 128 tokens, just beyond them, and well beyond."""
    changes = {} if "t5" in kind else {"max_position_embeddings": 256}
    # Large weights and ReLU's kink magnify rounding, in transformers as much as here.
    if dtype and kind in ("t5", "m2m-100", "nllb"):
        changes |= {"feed_forward_proj" if kind == "t5" else "activation_function": "gelu"}
    folder = save_model(kind, tmp_path / "model", changes=changes, deviation=0.12)
    original = Original(kind, folder, torch.float64)
    theirs = dict(original.model.named_parameters(remove_duplicate=False))
    with running(folder, "split", smoothing=0.1, dtype=dtype) as (task, engine):
        names = task.family.weight_names()
        for longest in (20, 128, 129, 200):
            pairs = [line_of(task.tokenizer, longest), *lines(3, longest=4)], lines(4, longest)
            original.model.zero_grad()
            (loss := original.loss(*pairs, smoothing=0.1)).backward()
            totals = engine.accumulate([batch_of(task, *pairs, chunks=1)])
            assert totals.results["loss"] == pytest.approx(loss.item(), rel=loss_tolerance)
            errors = {}
            for name, gradient in gradients_of(engine).items():
                expected = torch.cat([theirs[part].grad for part in names[name]])
                errors[name] = ((gradient - expected).norm() / expected.norm()).item()
            assert not {name: e for name, e in errors.items() if not e < tolerance}, longest


def assert_generates(original, task, engine, sources, **search):
    ids = [task.tokenizer.encode_source(s) for s in sources]
    found = [ranked[0].tokens for ranked in SequenceGenerator(task, engine).search(ids)]
    expected, end = original.generate(sources, **search)[:, 1:].tolist(), task.family.vocabulary.end
    assert found == [row[: row.index(end) + 1] if end in row else row for row in expected]
    return found


@every_kind
@pytest.mark.parametrize(
    ("split", "beam"), [("unsplit", 1), ("split", 1), ("unsplit", 3), ("split", 4)]
)
def test_greedy_and_beam_search(kind, split, beam, saved):
    original = Original(kind, saved(kind))
    with running(saved(kind), split, beam=beam, max_len_b=13) as (task, engine):
        found = assert_generates(
            original, task, engine, lines(12), num_beams=beam, max_new_tokens=13
        )
    assert len(set(map(tuple, found))) > 1


@pytest.mark.parametrize("seed", range(12))
def test_a_models_own_search_settings(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def any_of(*values):
        return values[rng.integers(len(values))]

    generation = {
        "num_beams": any_of(2, 3, 5),
        "length_penalty": any_of(0.0, 0.6, 1.0, 2.0),
        "early_stopping": [True, False, "never"][seed % 3],
        "no_repeat_ngram_size": any_of(0, 1, 2, 3),
        **any_of({"max_length": 12, "min_length": 4}, {"max_new_tokens": 9, "min_new_tokens": 2}),
        "forced_bos_token_id": any_of(None, 0),
        "forced_eos_token_id": any_of(None, 2),
        "bad_words_ids": any_of(None, [[5], [6], [2]]),
        "suppress_tokens": any_of(None, [7, 8, 9]),
        "renormalize_logits": any_of(None, True),
        "repetition_penalty": any_of(None, 0.8, 1.5),
    }
    folder = save_model("bart", tmp_path / "model", generation)
    with running(folder, "split") as (task, engine):
        assert_generates(Original("bart", folder), task, engine, lines(16, seed))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bart", {"tie_word_embeddings": False, "activation_function": "gelu_new"}),
        ("marian", {"share_encoder_decoder_embeddings": False}),
        ("t5", {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.1}),
    ],
)
def test_other_settings(kind, changes, tmp_path):
    folder, pairs = save_model(kind, tmp_path / "model", changes=changes), (lines(5), lines(5, 1))
    with running(folder, "split") as (task, engine):
        found = engine.evaluate([batch_of(task, *pairs)])["loss"]
    assert found == pytest.approx(Original(kind, folder).loss(*pairs).item(), rel=1e-5)
