"""The comparison of the fast forms with their references at the start of a run on a GPU."""

import pytest
import torch

from pipetrain import operators as ops
from pipetrain.operators import checking, fused_attention, products, table
from pipetrain.operators.checking import check_forms
from pipetrain.operators.dispatch import Form
from pipetrain.operators.samples import SAMPLES, Inputs
from tests.command import in_process
from tests.toy import TOY


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    """Forget the checks of other tests, and undo this one's."""
    for operator, forms in table.FAST_FORMS.items():
        monkeypatch.setattr(operator, "forms", forms)
    checking._check_once.cache_clear()
    yield
    checking._check_once.cache_clear()


def check_with(monkeypatch, operator, run):
    """Check an operator that has `run` as its only form, and return the lines."""
    monkeypatch.setattr(checking, "SAMPLES", {operator: SAMPLES[operator]})
    operator.forms = [Form(run, lambda *_: True)]
    lines = check_forms("cuda:0", torch.float16)
    assert bool(lines) != bool(operator.forms)
    return "\n".join(lines)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_sound_forms_stay_and_the_generator_is_left_alone(dtype):
    before = torch.cuda.get_rng_state(0)
    with torch.inference_mode():
        assert not check_forms("cuda:0", dtype)
    assert torch.equal(torch.cuda.get_rng_state(0), before)


@pytest.mark.gpu
def test_what_another_lane_draws_meanwhile_is_not_drawn_again(monkeypatch):
    drawn = []

    def draws(*arguments):
        drawn.append(torch.rand(1))
        return products.linear_forward.reference(*arguments)

    assert not check_with(monkeypatch, products.linear_forward, draws)
    assert torch.rand(1) not in drawn


@pytest.mark.gpu
def test_every_form_for_gpus_has_a_sample():
    make = Inputs(torch.float16, "cuda:0")
    for operator, forms in table.FAST_FORMS.items():
        arguments = [sample(make) for sample in SAMPLES.get(operator, ())]
        unsampled = {form.name for form in forms if not any(form.accepts(*a) for a in arguments)}
        if torch.cuda.get_device_capability() < (8, 0):
            unsampled.discard("flash_attention")
        unsampled.discard("dequantize_with_bitsandbytes")  # It is checked when it is first used.
        assert unsampled <= CPU_FORMS


CPU_FORMS = {
    *("kernel_attention", "KernelDropout", "kernel_layer_norm", "cross_entropy"),
    *("cached_attention", "log_softmax", "top_candidates", "kernel_add_grad_bias"),
    *("kernel_linear_forward", "kernel_linear_grad_input", "kernel_add_grad_weight"),
    *("add_grad_weight_in_panels", "KernelNormWithComputedWeights", "KernelHeadNorm"),
    *("KernelGating", "kernel_rotary", "few_rows_linear_forward", "dequantize"),
    *("kernel_decoding_linear", "top_continuations"),
}


@pytest.mark.gpu
def test_a_form_that_fails_is_dropped(monkeypatch):
    def refuses(*_):
        raise RuntimeError("no kernel for this type\nand more")

    line = check_with(monkeypatch, products.add_grad_weight, refuses)
    assert line.startswith("refuses fails (RuntimeError: no kernel for this type) on cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_a_form_that_differs_is_dropped(factor, monkeypatch):
    def skewed(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias) * factor

    assert "skewed differs" in check_with(monkeypatch, products.linear_forward, skewed)


@pytest.mark.gpu
def test_attention_whose_passes_drop_different_weights_is_dropped(monkeypatch):
    attend = fused_attention.padded_efficient_attention

    def forgetful(qkv, bias, options):
        other = options._replace(dropout=options.dropout and options.dropout._replace(seed=1))
        output = attend(qkv, bias, other)
        return output + (attend(qkv, bias, options) - output).detach()

    def never_drops(qkv, bias, options):
        return attend(qkv, bias, options._replace(dropout=None))

    assert "forgetful differs" in check_with(monkeypatch, ops.attention, forgetful)
    checking._check_once.cache_clear()
    assert "dropout keeps 100% instead of 70%" in check_with(
        monkeypatch, ops.attention, never_drops
    )


@pytest.mark.gpu
def test_a_run_goes_on_without_a_form_that_fails(toy, tmp_path, monkeypatch):
    def refuses(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(
        checking, "SAMPLES", {products.linear_forward: SAMPLES[products.linear_forward]}
    )
    flags = [*(flag for flag in TOY if flag != "--cpu"), "--distributed-world-size", 1]
    for command in (
        ["train", toy, *flags, "--max-update", 1, "--save-dir", tmp_path],
        ["evaluate", "--path", tmp_path, "--max-len-b", 2],
    ):
        checking._check_once.cache_clear()
        products.linear_forward.forms = [Form(refuses, lambda x, *_: x.is_cuda)]
        assert in_process(*command).stderr.count("refuses fails (RuntimeError: no kernel)") == 1


def test_a_cpu_is_not_checked(monkeypatch):
    monkeypatch.setattr(checking, "SAMPLES", None)
    assert not check_forms("cpu", None)
