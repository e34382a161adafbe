"""What the forms for GPUs save: memory, launches and unaligned products."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from pipetrain import operators as ops
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.models.transformer import TransformerFamily
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.operators import table
from pipetrain.operators.losses import cross_entropy_terms
from pipetrain.operators.samples import Inputs, attention_sample
from pipetrain.runtime.memory import TensorMemory
from tests.simulator.counts import counting
from tests.tiny import VOCABULARY, as_batch, job_of, model_config, random_pairs

pytestmark = pytest.mark.gpu


class RelativeFamily(TransformerFamily):
    def stack(self, side):
        sizes = {"relative_buckets": 8, "relative_max_distance": 9}
        return replace(super().stack(side), positions="relative", **sizes)


def count_gradients(family):
    """Return the counts of a second update's gradients, in bf16."""
    blocks = partial(family.blocks, SmoothedCrossEntropy(0.1))
    batch = as_batch(random_pairs(np.random.default_rng(0), 5, longest=13), 1)
    with closing(StreamsEngine(job_of(blocks, None, ["cuda:0"], dtype=torch.bfloat16))) as engine:
        engine.accumulate([batch])
        with counting() as counts:
            engine.accumulate([batch])
    return counts


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_with_dropout_keeps_no_scores(dtype):
    def kept(length):
        arguments = attention_sample(Inputs(dtype, "cuda:0"), [length, 9], head_dim=8, rate=0.1)
        with TensorMemory() as memory:
            output = ops.attention(*arguments)
        assert output.requires_grad
        return memory.held

    assert kept(128) <= 2.1 * kept(64)


def test_a_bias_needs_no_square_mask_past_a_limit(monkeypatch):
    monkeypatch.setattr(table, "_MAX_MASK_SIZE", 2 * 200 * 200)

    def kept(length):
        make = Inputs(torch.float16, "cuda:0")
        arguments = attention_sample(make, [length], head_dim=8, biased=True)
        with TensorMemory() as memory:
            output = ops.attention(*arguments)
        assert output.requires_grad
        return memory.held

    assert kept(201) < kept(200) / 4


@pytest.mark.parametrize(
    ("lengths", "rate"), [([1] * 65_536, 0), ([8192] * 17, 0.1)], ids=["sentences", "scores"]
)
def test_sizes_past_the_fused_kernels_limits_go_to_the_reference(lengths, rate):
    arguments = attention_sample(Inputs(torch.float32, "meta"), lengths, head_dim=8, rate=rate)
    assert not any(form.accepts(*arguments) for form in table.FAST_FORMS[ops.attention])


def test_float16_loses_no_unlikely_tokens_of_a_large_vocabulary():
    logits = torch.full((1, 1, 250_000), -18.0)
    logits[..., 0] = 0
    labels = torch.zeros(1, 1, dtype=torch.long)
    expected = cross_entropy_terms(logits.double(), labels)[0].item()
    arguments = logits.half().cuda(), labels.cuda(), (1.0, 0.0, 0.0), torch.ones(1).cuda()
    assert ops.cross_entropy(*arguments)[0].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.simulated
def test_an_update_has_few_launches_and_only_aligned_products():
    config = model_config(6, dropout=0.3, share_decoder_input_output_embed=True)
    aligned, odd = (
        count_gradients(TransformerFamily(config, dictionary_vocabulary(size, size)))
        for size in (48, 43)
    )
    assert aligned.launches.total() < 750
    assert not aligned.unaligned_products and not odd.unaligned_products


@pytest.mark.simulated
def test_a_stacks_layers_share_one_position_bias():
    one, three = (
        count_gradients(RelativeFamily(model_config(layers), VOCABULARY)).launches
        for layers in (1, 3)
    )
    assert three["_scaled_dot_product_efficient_attention"] == 6
    for operator in ("arange", "index", "where"):
        assert one[operator] == three[operator] > 0
