"""A quantised model beside the same model with its dequantised weights in plain tensors."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import UserError
from pipetrain.loading.models import open_outline
from pipetrain.models.task import Task
from pipetrain.operators.quantized import dense
from pipetrain.runtime import quantized
from pipetrain.runtime.context import Context
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.memory import TensorMemory
from pipetrain.runtime.tensors import PIECE_ELEMENTS, TensorSource
from pipetrain.runtime.worker import Worker
from tests.decoders import random_pairs, save_decoder
from tests.quantized.test_formats import KINDS, quantize, random_matrix
from tests.tiny import gradients_of, job_of, state_of, use_references

SPLIT = [2, 1, 1, 1], [0, 1, 2, 1]  # The two ends of a tie are on different lanes.
PAIRS = random_pairs(0)


@pytest.fixture(scope="module")
def outline(tmp_path_factory):
    return cache(lambda kind: open_outline(str(save_decoder(kind, tmp_path_factory.mktemp(kind)))))


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    monkeypatch.setattr(quantized, "_PANEL_SIZE", {"cpu": 4000, "cuda": 4000})


def task_of(outline, **model):
    config, vocabulary = outline
    config = replace(config, model=replace(config.model, **model))
    return Task(config, SimpleNamespace(vocabulary=vocabulary))


@contextmanager
def running(task, weights, split=(), **options):
    with closing(
        StreamsEngine(job_of(task.blocks, *split, starts_empty=True, **options))
    ) as engine:
        engine.load(TensorSource.of(weights))
        yield engine


def random_weights(task):
    """Return values for all of the task's weights, among them adapters that change the output."""
    plain = replace(
        task, config=replace(task.config, model=replace(task.config.model, quantize="none"))
    )
    with closing(StreamsEngine(job_of(plain.blocks, starts_empty=True))) as engine:
        specs = engine.read_state(lambda state: dict(state.specs))
    generator = torch.Generator().manual_seed(0)
    return {key: 0.3 * torch.randn(spec.shape, generator=generator) for key, spec in specs.items()}


def held_matrices(engine):
    return {key: m for worker in engine.workers for key, m in worker.weights.quantized.items()}


def loss_and_gradients(task, engine):
    totals = engine.accumulate([[Chunk(data) for data in task.make_chunks(*PAIRS, 3)]])
    return totals.results["loss"], gradients_of(engine)


def assert_follows_dequantized(outline, kind, tuning, split=(), tolerance=1e-5, **options):
    """Return the keys of the matrices that were quantised."""
    task, plain = task_of(outline, quantize=kind, **tuning), task_of(outline, **tuning)
    weights = random_weights(task)
    with running(task, weights, split, **options) as engine:
        kinds = {key: matrix.kind for key, matrix in held_matrices(engine).items()}
        torch.testing.assert_close(state_of(engine), weights, rtol=0, atol=0)
        loss, gradients = loss_and_gradients(task, engine)
    for key, its_kind in kinds.items():
        weights[key] = dense(quantize(its_kind, weights[key]), weights[key].dtype)
    with running(plain, weights) as engine:
        expected_loss, expected = loss_and_gradients(plain, engine)
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 10 * tolerance * gradient.norm(), name
    return kinds


@pytest.mark.parametrize(
    ("model", "kind", "split", "options"),
    [
        ("llama", "nf4", (), {}),
        ("llama", "nf4", SPLIT, {"schedule": "zero_bubble"}),
        ("mistral", "nf4", SPLIT, {"schedule": "gpipe", "recompute": "always"}),
        ("gemma2", "int8", SPLIT, {}),
    ],
)
def test_lora_has_the_loss_and_gradients_of_the_dequantised_model(
    model, kind, split, options, outline, float64
):
    kinds = assert_follows_dequantized(
        outline(model), kind, {"lora_rank": 2}, split, 1e-12, **options
    )
    gives_logits = "model/output.weight" if model == "mistral" else "model/target_embedding.weight"
    assert kinds.pop(gives_logits) == "int8"
    assert list(kinds.values()) == [kind] * (3 * 4 + (model == "mistral"))


@pytest.mark.parametrize("references", [False, True])
def test_only_frozen_matrices_are_quantised(references, outline, monkeypatch):
    if references:
        use_references(monkeypatch)
    tuning = {"freeze": ["output.weight", "decoder.1.*.weight"]}  # Their biases are trained.
    kinds = assert_follows_dequantized(outline("llama"), "nf4", tuning, SPLIT)
    assert len(kinds) == 5 and all("decoder.1" in key or "embedding" in key for key in kinds)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 1e-2)])
def test_on_the_kernels(dtype, tolerance, outline):
    assert_follows_dequantized(
        outline("mistral"), "nf4", {"lora_rank": 2}, (), tolerance, dtype=dtype
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [("nf4", None, 1e-5), ("nf4", torch.float16, 2e-3), ("int8", torch.bfloat16, 1e-2)],
)
def test_on_a_gpu(kind, dtype, tolerance, outline):
    split = [2, 3], ["cuda:0", "cuda:0"]
    assert_follows_dequantized(
        outline("mistral"), kind, {"lora_rank": 2}, split, tolerance, dtype=dtype
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_finds_the_codes_that_a_cpu_does(kind):
    weight, matrix = random_matrix(999, 333), quantized.QuantizedMatrix(kind, 999, 333).cuda()
    matrix.write(0, weight.flatten())
    torch.testing.assert_close(
        matrix.cpu().state_dict(), quantize(kind, weight).state_dict(), rtol=0, atol=0
    )


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_dequantises_in_one_launch(kind):
    from tests.simulator.counts import counting

    matrix = quantize(kind, random_matrix(64, 48)).cuda()
    dense(matrix, torch.bfloat16)
    with counting() as counts:
        dense(matrix, torch.bfloat16)
    assert counts.launches.total() == 1 and not counts.host_waits


@pytest.mark.parametrize("references", [False, True])
@pytest.mark.parametrize("targets", [["q"], ["q", "out", "ffn_in", "ffn_out"]])
def test_no_dequantised_matrix_outlives_its_product(references, targets, outline, monkeypatch):
    if references:
        use_references(monkeypatch)
    sizes = {"decoder_ffn_embed_dim": 2000, "lora_targets": targets}
    layer = task_of(outline("llama"), quantize="nf4", lora_rank=1, **sizes).blocks()[1].build()
    context, x = Context(dtype=torch.bfloat16), torch.ones(1, 36, requires_grad=True)
    layer.feed_forward(replace(context, casts={}), x)  # This makes the thread's one buffer.
    with TensorMemory() as memory:
        context.cast_together(layer._linear_weights)
        output = layer.feed_forward(context, x)
        kept = memory.held
    assert output.requires_grad and kept < 2000 * 36  # Half of the smaller matrix in 16 bits.


def test_loading_holds_a_few_pieces_beside_the_quantised_weights(outline):
    task = task_of(outline("llama"), quantize="nf4", lora_rank=1, decoder_ffn_embed_dim=60_000)
    weights = Worker(job_of(task.blocks, starts_empty=True), 0, None).weights
    with TensorMemory() as memory:
        for key, spec in weights.inventory().quantized.items():
            for start in spec.starts:
                weights.write(key, start, torch.ones(min(PIECE_ELEMENTS, spec.size - start)))
    matrices = sum(matrix.numel() for matrix in weights.quantized.values())
    packed = sum(p.nbytes for matrix in weights.quantized.values() for p in matrix.parameters())
    assert matrices > 19e6 and packed < 0.6 * matrices
    assert sum(tensor.nbytes for tensor in weights.tensors.values()) < matrices
    assert memory.held < 1000 and memory.peak < 6 * 4 * PIECE_ELEMENTS


def test_weights_that_are_not_finite_are_refused(outline):
    task = task_of(outline("llama"), quantize="nf4", lora_rank=2)
    weights = random_weights(task)
    weights["model/decoder.1.attention.out.weight"][3, 3] = torch.nan
    with (
        pytest.raises(UserError, match=r"decoder.1.attention.out.weight\. It"),
        running(task, weights),
    ):
        pass
