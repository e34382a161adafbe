"""Decoding with int8 on a CPU: exact integers, and the same bits in any batch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pipetrain import Translator
from pipetrain import operators as ops
from pipetrain.kernels import decoding_linear as kernel
from pipetrain.kernels.arithmetic import FLOATS, integer_arithmetics
from pipetrain.operators.decoding_products import quantize_input
from pipetrain.operators.quantized import dense
from pipetrain.runtime.context import Context
from pipetrain.runtime.cores import set_thread_count
from pipetrain.runtime.quantized import INPUT_GROUP
from tests.export.decoder_models import save_chat_model
from tests.pretrained.made_up import lines
from tests.pretrained.test_commands import SPLIT
from tests.pretrained.test_tuning import LORA
from tests.quantized.test_commands import LAST, evaluate
from tests.quantized.test_formats import quantize, random_matrix
from tests.toy import history

FORMS = [ops.decoding_linear, ops.decoding_linear.reference]


@pytest.fixture(autouse=True)
def _seeded_and_planned_anew(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(kernel, "_plan", kernel._plan.__wrapped__)


def use(monkeypatch, arithmetic, vectors):
    layout = kernel.layout_for(torch.float32, False)._replace(
        arithmetic=arithmetic, vectors=vectors
    )
    monkeypatch.setattr(kernel, "layout_for", lambda *_: layout)


def test_every_instruction_gives_the_exact_sums_and_the_same_bits(monkeypatch):
    weight = torch.randint(-127, 128, (70, 300))
    weight[:, 0], weight[0], weight[1] = 127, 127, -127  # So that each row's scale is 1.
    # Whole numbers that span 254 are their own codes. The largest would saturate 16 bits.
    x = torch.randint(255, (9, 300))
    x[0], x[:, ::INPUT_GROUP], x[:, 1::INPUT_GROUP] = 254, 0, 254
    x -= torch.tensor([0, 254, 0, 1, 100, 127, 128, 253, 254])[:, None]
    x[1] = -x[0]
    matrix, noisy, results = quantize("int8", weight), torch.randn(9, 300), []
    assert ops.decoding_linear.reference(x.float(), matrix, None, Context()).equal(
        x @ weight.T * 1.0
    )
    for number, arithmetic in enumerate(integer_arithmetics()):
        use(monkeypatch, arithmetic, vectors=1 if number else 4)
        assert kernel.linear(x.float(), matrix, None).equal(x @ weight.T * 1.0)
        results.append(kernel.linear(noisy, matrix, None))
    assert all(result.equal(results[0]) for result in results)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(is_quantized, monkeypatch):
    monkeypatch.setattr(kernel, "_MIN_SHARED_WORK", 1)
    monkeypatch.setattr(kernel, "_MOST_INPUT_WORDS", 1)
    monkeypatch.setattr(kernel, "_ENOUGH_ROWS", 20)
    rng, threads = np.random.default_rng(0), torch.get_num_threads()

    def multiply(threads, x, weight, bias, residual):
        set_thread_count(threads)
        return kernel.linear(x, weight, bias, torch.float32, True, residual)

    with ThreadPoolExecutor(1) as thread:
        for rows in (1, 2, 5, 6, 7, 21, 50):
            for depth, outputs in rng.choice([1, 5, 63, 65, 127, 129, 530], (3, 2)).tolist():
                x, bias, residual = map(torch.randn, [(rows, depth), outputs, (rows, outputs)])
                weight = random_matrix(outputs, depth)
                weight = quantize("int8", weight) if is_quantized else weight
                one, three = (
                    thread.submit(multiply, n, x, weight, bias, residual).result() for n in (1, 3)
                )
                alone = thread.submit(multiply, 1, x[-1:], weight, bias, residual[-1:]).result()
                assert one.equal(three) and one[-1:].equal(alone)
                arguments = x, weight, bias, Context(), None, True, residual
                expected = ops.decoding_linear.reference(*arguments)
                torch.testing.assert_close(one, expected, rtol=1e-5, atol=1e-4)
    set_thread_count(threads)


def test_the_narrow_tile_of_floats_gives_the_bits_of_the_wide_one(monkeypatch):
    x, weight, results = torch.randn(9, 301), torch.randn(70, 301), []
    for vectors in (1, 4):
        use(monkeypatch, FLOATS, vectors)
        results.append(kernel.linear(x, weight, None))
    assert results[0].equal(results[1])


@pytest.mark.parametrize("bias", [torch.linspace(-1, 1, 150), None], ids=["LayerNorm", "RMSNorm"])
def test_a_norm_on_the_way_gives_the_bits_of_one_before(bias):
    norm = ops.Normalized(torch.randn(9, 150) + 3, torch.randn(150), bias, 1e-3)
    arguments = quantize("int8", torch.randn(20, 150)), None, Context()
    expected = ops.decoding_linear(ops.layer_norm(*norm), *arguments)
    assert ops.decoding_linear(norm, *arguments).equal(expected)


def test_an_outlier_costs_only_its_own_group_any_precision():
    x = torch.randn(5, 3 * INPUT_GROUP)
    x[:, 7], x[:, 300] = 1000, 0
    codes, scales = quantize_input(x)
    errors = (codes * scales).flatten(1) - x
    assert errors[:, INPUT_GROUP:].abs().max() < 0.02 and not errors[:, 300].any()


@pytest.mark.parametrize("form", FORMS, ids=["kernel", "reference"])
def test_rows_of_zeros_and_of_numbers_that_are_not_finite(form):
    x, matrix = torch.randn(8, 150), quantize("int8", torch.randn(20, 150))
    x[:4, 140] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf])
    x[4], x[5], x[6] = 0, 1e-42, 1e30
    output, exact = form(x, matrix, None, Context()), x @ dense(matrix, torch.float32).T
    assert not output[:4].isfinite().any() and not output[4:6].any()
    for row in (6, 7):
        assert (output[row] - exact[row]).abs().max() < 0.02 * exact[row].abs().max()


def assert_batches_do_not_matter(model, **options):
    sources, results = lines(12), []
    for batch_size in (1, 5):
        with Translator(model, batch_size=batch_size, beam=3, max_len_b=8, **options) as translator:
            results.append(translator.score(sources, translator.translate(sources)))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["flan-t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_a_sentence_is_translated_and_scored_alike_in_any_batch(kind, saved):
    assert_batches_do_not_matter(saved(kind), quantize="int8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_batches_do_not_matter_where_prompts_share_their_beginning(kind, tmp_path):
    model = save_chat_model(kind, tmp_path / "model")
    assert_batches_do_not_matter(model, quantize="int8", source_lang="de", target_lang="en")


@pytest.mark.slow
def test_a_run_with_adapters_decodes_as_it_validated(tune):
    flags = ["validation.eval_bleu=true", "--max-len-a", 0, "--max-len-b", 6]
    run = tune("flan-t5", *LORA, "--quantize", "int8", "--lr", 0.02, *SPLIT, *flags)
    valid, scores = history(run, "valid")[-1], evaluate(run / LAST, "--batch-size", 3)
    assert [scores["loss"], scores["bleu"]] == pytest.approx([valid["loss"], valid["bleu"]], 1e-5)


@pytest.mark.slow
def test_batches_do_not_matter_beside_adapters(tune):
    assert_batches_do_not_matter(tune("t5", *LORA, "--quantize", "int8", "--lr", 0.02))
