"""Every decoder-only family, split and unsplit, against transformers."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import UserError
from pipetrain.inference.forced import Scorer
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.interop.huggingface.decoder_weights import convert_decoder_weights
from pipetrain.interop.huggingface.repository import open_repository
from pipetrain.interop.huggingface.weights import open_weights
from pipetrain.loading.models import open_outline
from pipetrain.models.prompted_pairs import PromptedPairs
from pipetrain.models.task import Task
from pipetrain.runtime.job import Chunk
from tests.decoders import KINDS, OriginalDecoder, random_pairs, save_decoder
from tests.tiny import gradients_of, job_of

every_kind = pytest.mark.parametrize("kind", KINDS)
SPLITS = {"unsplit": ([5], [0]), "split": ([2, 1, 1, 1], [0, 1, 2, 0]), "two": ([2, 3], [0, 1])}
GPU_SPLITS = {"gpu": ([5], ["cuda:0"]), "gpu split": ([2, 2, 1], ["cuda:0", "cuda:0", "cuda:0"])}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_decoder(kind, tmp_path_factory.mktemp(kind)))


@contextmanager
def running(folder, split, smoothing=0.0, dtype=None, **decoding):
    """Start the model without a tokenizer: these tests give it ids."""
    config, vocabulary = open_outline(str(folder))
    config.optimization.label_smoothing = smoothing
    config.generation = replace(config.generation, **decoding)
    tokenizer = SimpleNamespace(vocabulary=vocabulary)
    stored = open_weights(open_repository(str(folder)))
    config.model, weights = convert_decoder_weights(stored, Task(config, tokenizer).family)
    task, placement = Task(config, tokenizer), (SPLITS | GPU_SPLITS)[split]
    job = job_of(task.blocks, *placement, starts_empty=True, thread_safe=True, dtype=dtype)
    with closing(StreamsEngine(job)) as engine:
        engine.load(weights)
        yield task, engine


def gradient_errors(original, task, engine, pairs, chunks):
    """Return the loss's relative error, and each gradient's."""
    original.model.zero_grad()
    (expected := original.loss(*pairs, smoothing=0.1)).backward()
    totals = engine.accumulate([[Chunk(data) for data in task.make_chunks(*pairs, chunks)]])
    theirs, names, errors = original.weights(), task.family.weight_names(), {}
    gradients = gradients_of(engine)
    for name, gradient in gradients.items():
        wanted = torch.cat([theirs[part].grad for part in names[name]])
        errors[name] = ((gradient - wanted).norm() / wanted.norm()).item()
    assert sum(map(torch.numel, gradients.values())) == sum(map(torch.numel, {*theirs.values()}))
    return abs(totals.results["loss"] / expected.item() - 1), errors


@every_kind
@pytest.mark.parametrize("split", ["unsplit", "split"])
def test_the_loss_and_every_gradient_in_float64(kind, split, saved, float64):
    original = OriginalDecoder(saved(kind), torch.float64)
    with running(saved(kind), split, smoothing=0.1) as (task, engine):
        for shared, chunks in [(9, 2), (0, 3)]:
            pairs = random_pairs(shared, shared=shared)
            loss_error, errors = gradient_errors(original, task, engine, pairs, chunks)
            assert loss_error < 1e-12
            assert not {name: error for name, error in errors.items() if not error < 1e-10}


PRECISIONS = pytest.mark.parametrize(
    ("dtype", "loss_tolerance", "tolerance"),
    [(None, 1e-5, 2e-5), (torch.bfloat16, 5e-3, 0.1)],
    ids=["float32", "bfloat16"],
)


def assert_close_gradients(folder, split, dtype, loss_tolerance, tolerance):
    """The pairs are short, and then on both sides of 128 tokens."""
    original = OriginalDecoder(folder, torch.float64)
    with running(folder, split, smoothing=0.1, dtype=dtype) as (task, engine):
        for shared, longest in [(5, 12), (0, 12), (100, 30)]:
            pairs = random_pairs(longest, 4, shared, longest)
            loss_error, errors = gradient_errors(original, task, engine, pairs, chunks=1)
            assert loss_error < loss_tolerance
            assert not {name: e for name, e in errors.items() if not e < tolerance}, shared


@every_kind
@PRECISIONS
def test_gradients_on_the_kernels(kind, dtype, loss_tolerance, tolerance, tmp_path):
    folder = save_decoder(kind, tmp_path, deviation=0.12)
    assert_close_gradients(folder, "split", dtype, loss_tolerance, tolerance)


@pytest.mark.gpu
@every_kind
@PRECISIONS
@pytest.mark.parametrize(("split", "head_dim"), [("gpu", 10), ("gpu split", 16)])
def test_gradients_on_a_gpu(kind, dtype, loss_tolerance, tolerance, split, head_dim, tmp_path):
    """The fused kernels take only heads that are a multiple of 8 wide."""
    folder = save_decoder(kind, tmp_path, changes={"head_dim": head_dim}, deviation=0.12)
    assert_close_gradients(folder, split, dtype, loss_tolerance, tolerance)


def assert_generates(folder, split, beam, count=6):
    original, (prompts, _) = OriginalDecoder(folder), random_pairs(beam, count)
    with running(folder, split, beam=beam, max_len_a=0, max_len_b=11) as (task, engine):
        tokens = [ranked[0].tokens for ranked in SequenceGenerator(task, engine).search(prompts)]
    search = {"num_beams": beam, "max_new_tokens": 11}
    assert tokens == [original.generate(prompt, **search) for prompt in prompts]
    assert len(set(map(tuple, tokens))) > 1


@every_kind
@pytest.mark.parametrize(("split", "beam"), [("unsplit", 1), ("split", 3)])
def test_greedy_and_beam_search(kind, split, beam, saved):
    assert_generates(saved(kind), split, beam)


@pytest.mark.gpu
@every_kind
def test_beam_search_on_a_gpu(kind, tmp_path):
    assert_generates(save_decoder(kind, tmp_path, changes={"head_dim": 16}), "gpu split", 3, 4)


@every_kind
def test_scores_of_given_targets(kind, saved):
    original, pairs = OriginalDecoder(saved(kind)), random_pairs(1)
    with running(saved(kind), "two") as (task, engine):
        scores = Scorer(task, engine).score(*pairs)
    for log_probs, *pair in zip(scores, *pairs, strict=True):
        assert log_probs == pytest.approx(original.log_probs(*pair).tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_a_chunk_holds_each_pair_and_its_common_beginning_once(seed):
    rng = np.random.default_rng(seed)
    shared, count = int(rng.integers(0, 9)), int(rng.integers(1, 5))
    prompts, targets = random_pairs(seed, count, shared, longest=4)
    data = PromptedPairs(prompts, targets).to("cpu")
    rows, prefix = data.decoder_input, data.shared_prefix
    assert bool(prefix) == (count > 1 and shared >= 4)
    index, keys = (prefix.layout.index, prefix.keys) if prefix else (slice(None), rows)
    tokens, positions = (
        [part.tolist() for part in values[index].split(keys.lengths.tolist())[-count:]]
        for values in (rows.tokens, rows.positions)
    )
    assert tokens == [[*p, *t[:-1]] for p, t in zip(prompts, targets, strict=True)]
    assert positions == [list(range(len(sentence))) for sentence in tokens]
    assert len(rows.tokens) <= sum(map(len, tokens)) - bool(prefix) * (count - 1) * shared
    assert data.labels.tolist() == np.concatenate(targets).tolist()
    predicting = [
        len(p) - 1 + n for p, t in zip(prompts, targets, strict=True) for n in range(len(t))
    ]
    assert rows.positions[data.scored].tolist() == predicting


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same_loss(folder):
    pairs = random_pairs(0, 3)
    with running(folder, "two") as (task, engine):
        loss = engine.evaluate([[Chunk(data) for data in task.make_chunks(*pairs, 1)]])["loss"]
    assert loss == pytest.approx(OriginalDecoder(folder).loss(*pairs).item(), rel=1e-5)


_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"rope_theta": 77, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0, "alpha": 5.0}}),
        ("qwen2", {"rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen2", {"rope_scaling": _YARN | {"attention_factor": 1.5, "truncate": False}}),
        ("mistral", {"sliding_window": None, "hidden_act": "gelu", "attention_bias": True}),
        ("gemma3_text", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 2, "rope_theta": 30}),
    ],
)
def test_fields_as_older_releases_wrote_them(kind, fields, tmp_path):
    edit_config(save_decoder(kind, tmp_path), rope_parameters=None, **fields)
    assert_same_loss(tmp_path)


def test_an_output_with_values_of_its_own_is_not_tied(tmp_path):
    path = save_decoder("qwen3", tmp_path) / "model.safetensors"
    weights = load_file(path)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, path, {"format": "pt"})
    assert_same_loss(tmp_path)


_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 5, "long_factor": [2.0] * 5}


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("llama", {"model_type": "qwen3_moe"}, "model_type qwen3_moe"),
        ("llama", {"rope_parameters": _LONGROPE}, "rope_type = longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = mish"),
        ("llama", {"num_key_value_heads": 4}, "groups of one size"),
        ("qwen3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("mistral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("hunyuan_v1_dense", {"use_cla": True}, "use_cla"),
    ],
)
def test_what_would_change_results_is_refused_by_name(kind, fields, named, saved, tmp_path):
    (tmp_path / "config.json").write_text((saved(kind) / "config.json").read_text())
    edit_config(tmp_path, **fields)
    with pytest.raises(UserError, match=named):
        open_outline(str(tmp_path))
