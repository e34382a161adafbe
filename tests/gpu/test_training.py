"""Every family, objective, optimiser and backend trains, saves and decodes as on the CPU."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.command import in_process, metrics, pipetrain
from tests.gpu.layouts import two_gpus
from tests.toy import TOY, tensors, write_toy

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow

EXAMPLE = f"{Path(__file__).parents[2] / 'recipes/examples/seq2seq.py'}:build"
NEW = [*(flag for flag in TOY if flag != "--cpu"), "--dropout", 0]
# The keys' bias has no gradient but rounding errors, which a tiny epsilon would turn into steps.
SHORT = ["-s", "de", "-t", "en", "--batch-size", 8, "--max-update", 3, "--log-interval", 1]
SHORT += ["--lr", 0.003, "--warmup-updates", 0, "--adam-eps", 1e-4, "--validate-first=false"]
SHORT += ["--pipeline-chunks", 2, "--eval-bleu", "--beam", 2, "--max-len-b", 6]
ONE_GPU = ["--pipeline-devices", 0]

PRECISIONS = {"fp32": ["--bf16=false"], "bf16": ["--bf16"], "fp16": ["--fp16", "--bf16=false"]}
# Of a loss. They are a few times each type's rounding error.
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}

# The kind of pretrained model, if any, and the flags of each case.
CASES = {
    "transformer": (None, []),
    "custom": (None, ["--model-factory", EXAMPLE]),
    "rdrop": (None, ["--rdrop-alpha", 1, "--label-smoothing", 0.1]),
    "adafactor": (None, ["--optimizer", "adafactor", "--adafactor-eps", "1e-8,1e-3"]),
    "muon-and-ema": (None, ["--optimizer", "muon", "--store-ema", "--use-ema"]),
    **{kind: (kind, []) for kind in ("t5", "mt5", "bart", "mbart-50", "marian", "nllb")},
    "nllb-lora": ("nllb", ["--lora-rank", 8]),
    "t5-lora": ("flan-t5", ["--lora-rank", 3]),
    "m2m-100-frozen": ("m2m-100", ["--freeze", "encoder,embeddings"]),
}
QUICK_IN_BF16 = ["transformer", "rdrop", "muon-and-ema", "t5", "marian", "nllb-lora"]

# The made-up models' own sizes are odd, which fused attention does not take.
ALIGNED_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1}
ALIGNED_BART = {"d_model": 16, "encoder_attention_heads": 2, "encoder_layers": 1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("text"), train=24, valid=4)


@pytest.fixture(scope="module")
def train(text, tmp_path_factory):
    """Return a function that trains a case once for the same arguments, and gives its folder."""

    @cache
    def pretrained(kind, aligned):
        from tests.pretrained.made_up import save_model  # transformers takes seconds to import.

        sizes = (ALIGNED_T5 if "t5" in kind else ALIGNED_BART) if aligned else None
        # With larger weights, rounding to bf16 changes T5's gradients by a third on any device.
        folder = tmp_path_factory.mktemp(kind) / "model"
        return save_model(kind, folder, changes=sizes, deviation=0.1)

    @cache
    def run(case, precision, *flags, aligned=True, command=in_process):
        kind, own = CASES[case]
        model = ["--finetune-from-model", pretrained(kind, aligned)] if kind else NEW
        flags = [*model, *SHORT, *own, *PRECISIONS[precision], *flags]
        folder = tmp_path_factory.mktemp("run")
        log = command("train", text, *flags, "--save-dir", folder).stderr
        assert ("cuda:0" in log) == ("--cpu" not in flags)
        assert "a slower form is used" not in log
        return folder

    return run


def assert_same_run(run, expected, tolerance):
    for event, key, factor in [
        ("train_inner", "loss", 1),
        ("train_inner", "gnorm", 5),
        ("valid", "loss", 1),
    ]:
        actual, wanted = ([row[key] for row in metrics(r, event)] for r in (run, expected))
        assert wanted and actual == pytest.approx(wanted, rel=factor * tolerance), key
    assert "bleu" in metrics(run, "valid")[-1]

    # The optimiser's state is there too, and so shows every weight's gradient.
    actual, wanted = tensors(run), tensors(expected)
    assert actual.keys() == wanted.keys()
    for part in {key.partition("/")[0] for key in wanted}:
        keys = [key for key in wanted if key.startswith(f"{part}/")]
        ours, theirs = (torch.cat([t[key].flatten() for key in keys]) for t in (actual, wanted))
        assert (ours - theirs).norm() <= 10 * tolerance * theirs.norm(), part


def assert_same_translations(case, run, text, precision, *flags, command=in_process):
    def translate(command, *flags):
        factory = ["--model-factory", EXAMPLE] if case == "custom" else []
        flags = ["--path", run, "--input", text / "valid.de", "--json", *factory, *flags]
        lines = command("translate", *flags).stdout.splitlines()
        return [json.loads(line)["hypotheses"][0] for line in lines]

    actual = translate(command, *PRECISIONS[precision], *flags)
    expected = translate(in_process, "--cpu", *PRECISIONS["fp32"])
    same = [(a, b) for a, b in zip(actual, expected, strict=True) if a["text"] == b["text"]]
    # Rounding to 16 bits may turn a near tie.
    assert len(expected) == 4 and len(same) >= (4 if precision == "fp32" else 3)
    for ours, theirs in same:
        assert ours["score"] == pytest.approx(theirs["score"], rel=2 * TOLERANCES[precision])


def skip_without(precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")


def is_quick(case, precision):
    return case in {"fp32": CASES, "bf16": QUICK_IN_BF16, "fp16": ["transformer"]}[precision]


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(case, precision, marks=[] if is_quick(case, precision) else slow)
        for case in CASES
        for precision in PRECISIONS
        if not ("t5" in case and precision == "fp16")  # That is refused.
    ],
)
def test_one_gpu_gives_the_numbers_of_the_cpu(train, text, case, precision):
    skip_without(precision)
    run = train(case, precision, *ONE_GPU)
    assert_same_run(run, train(case, "fp32", "--cpu"), TOLERANCES[precision])
    assert_same_translations(case, run, text, precision, *ONE_GPU)


@slow
@pytest.mark.parametrize(
    ("case", "precision"), [("t5", "fp32"), ("t5", "bf16"), *(("nllb-lora", p) for p in PRECISIONS)]
)
def test_so_does_a_model_of_odd_sizes(train, text, case, precision):
    skip_without(precision)
    run = train(case, precision, *ONE_GPU, aligned=False)
    assert_same_run(run, train(case, "fp32", "--cpu", aligned=False), TOLERANCES[precision])
    assert_same_translations(case, run, text, precision, *ONE_GPU)


@two_gpus
@pytest.mark.parametrize("backend", ["streams", "native", "rpc"])
@pytest.mark.parametrize(
    ("case", "balance", "precision"),
    [
        ("transformer", "3,3", "fp32"),
        pytest.param("t5", "2,5", "bf16", marks=slow),
        pytest.param("nllb-lora", "5,2", "bf16", marks=slow),
        pytest.param("adafactor", "3,3", "fp16", marks=slow),
    ],
)
def test_so_does_every_backend_on_two_gpus(train, text, backend, case, balance, precision):
    skip_without(precision)
    command = in_process if backend == "streams" else pipetrain
    split = ["--pipeline-backend", backend, "--pipeline-devices", "0,1"]
    split += ["--pipeline-balance", balance]
    run = train(case, precision, *split, command=command)
    assert_same_run(run, train(case, "fp32", "--cpu"), TOLERANCES[precision])
    if backend == "streams" or case != "transformer":  # Training has decoded too, in validation.
        assert_same_translations(case, run, text, precision, *split, command=command)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        ("t5", "bf16"),
        ("nllb", "bf16"),
        *(pytest.param(case, "fp32", marks=slow) for case in ("t5", "nllb", "rdrop")),
    ],
)
def test_recomputing_on_two_lanes_draws_the_same_dropout(train, case, precision):
    skip_without(precision)
    dropout = ["--dropout", 0.2, "--attention-dropout", 0.3]
    split = [
        "--pipeline-devices",
        "0,1",
        "--pipeline-share-devices",
        "--pipeline-backend",
        "streams",
    ]
    split += ["--pipeline-balance", "3,3" if case == "rdrop" else "2,5"]
    split += ["--pipeline-checkpoint", "always"]
    whole = train(case, precision, *ONE_GPU, *dropout)
    assert_same_run(train(case, precision, *dropout, *split), whole, TOLERANCES[precision] / 5)
    with pytest.raises(AssertionError):
        assert_same_run(whole, train(case, precision, *ONE_GPU), TOLERANCES[precision])


@slow
@pytest.mark.simulated
@pytest.mark.parametrize("card", ["V100", "P100"])
@pytest.mark.parametrize("case", ["transformer", "nllb"])
def test_a_card_without_flash_attention_trains_in_fp16(train, card, case):
    def on_that_card(*args):
        return pipetrain(*args, env={"SIMULATED_GPU": card})

    run = train(case, "fp16", *ONE_GPU, command=on_that_card)
    assert_same_run(run, train(case, "fp32", "--cpu"), TOLERANCES["fp16"])
