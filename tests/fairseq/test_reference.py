"""pipetrain's numbers against those that fairseq computed on an extract of Multi30k."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from pipetrain.interop.fairseq.checkpoint import read_fairseq
from pipetrain.runtime.weights import Weights
from tests.command import in_process
from tests.fairseq.parity import assert_same_updates, evaluate, train
from tests.tiny import whole

PLAIN = """--arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-attention-heads 4
    --decoder-attention-heads 4"""
PIPELINED = "--arch transformer_iwslt_de_en_pipeline_parallel"
TRACE = """--encoder-embed-dim 32 --decoder-embed-dim 32 --encoder-ffn-embed-dim 64
    --decoder-ffn-embed-dim 64 --share-decoder-input-output-embed --dropout 0
    --optimizer adam --adam-betas (0.9,0.98) --lr-scheduler inverse_sqrt --weight-decay 0.0001
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --num-workers 0
    --log-format json --no-epoch-checkpoints
    --lr 2e-3 --warmup-updates 10 --max-tokens 512 --seed 1 --disable-validation"""
SPLIT = "--pipeline-balance 1,3,2,1,1 --pipeline-devices 0,1,0,2,3"
SPLIT_PIPELINED = """--pipeline-model-parallel --pipeline-balance [1,3,5,3,3,1]
    --pipeline-devices [0,1,0,2,3,0]"""
ACCUMULATED = "--clip-norm 0.5 --update-freq 2 --warmup-init-lr 1e-7 --no-save"
SEARCH = "--max-len-a 1.2 --max-len-b 10 --remove-bpe"

# How far from fairseq a separately written float32 implementation came.
USUAL = {"loss": 5.6e-6, "gnorm": 1e-4}
LARGE_EPSILON = {"loss": 2e-6, "gnorm": 4e-7}
LONG = {"loss": 1.9e-5, "gnorm": 1e-3}

split_and_unsplit = pytest.mark.parametrize("split", [False, True], ids=["unsplit", "split"])


@pytest.fixture
def reference(reference_data):
    return reference_data / "fairseq-reference"


@pytest.fixture
def fairseqs_norm(monkeypatch):
    """Sums the squares of the gradients as they were summed for the traces.

    torch 2.13 kept eight running sums in float32, which lose small terms, so the traces' norms are
    up to 8e-7 too low. torch 2.16 sums accurately, and would miss them for that reason alone.
    """

    def norm(weights):
        layers = torch.nn.ModuleList(weights.modules.values()).modules()
        parts = {
            weight: getattr(layer, "part_sizes", {}).get(name, len(weight))
            for layer in layers
            for name, weight in layer.named_parameters(recurse=False)
        }
        sums = [
            part.reshape(-1, 8).square().numpy().cumsum(0)[-1].sum(dtype=float)
            for name, weight in weights.trained.items()
            if name not in weights.copies
            for part in weight.grad.split(parts[weight])
        ]
        return torch.tensor(sum(sums), dtype=torch.float64).sqrt()

    monkeypatch.setattr(Weights, "gradient_norm", norm)


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def with_weights(checkpoint, weights, folder):
    """A `.pt` file for tensors that were kept without one."""
    state = torch.load(checkpoint, weights_only=False)
    state["model"].update(load_file(weights))
    torch.save(state, folder / "weights.pt")
    return folder / "weights.pt"


def stored(save_dir, group):
    tensors = load_file(save_dir / "checkpoint_last.safetensors")
    return {k.split("/")[1]: t for k, t in tensors.items() if k.startswith(f"{group}/")}


def converted(reference, name, folder):
    path = with_weights(reference / "trace/init.pt", reference / "trace" / name, folder)
    return {key.split("/")[1]: tensor for key, tensor in whole(read_fairseq(path).tensors).items()}


def train_plain(reference, save_dir, split, flags, start=("--finetune-from-model", "init.pt")):
    placement = f"{SPLIT} --pipeline-chunks 3" if split else ""
    flags = f"{PLAIN} {TRACE} {flags} {placement}".split()
    return train(reference / "data-bin", save_dir, *flags, start[0], reference / "trace" / start[1])


@split_and_unsplit
def test_first_gradients(reference, split, tmp_path):
    train_plain(reference, tmp_path / "run", split, "--max-update 1")
    gradients = {name: m / (1 - 0.9) for name, m in stored(tmp_path / "run", "exp_avg").items()}
    expected = converted(reference, "grad_update1.safetensors", tmp_path)
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-7)


@split_and_unsplit
@pytest.mark.parametrize(
    ("name", "flags", "tolerances", "weights"),
    [
        ("", "", USUAL, 1e-3),
        ("_eps_wd", "--adam-eps 1e-4 --weight-decay 0.1", LARGE_EPSILON, 5e-7),
    ],
    ids=["usual", "large epsilon"],
)
@pytest.mark.usefixtures("fairseqs_norm")
def test_updates_and_final_weights(reference, name, flags, tolerances, weights, split, tmp_path):
    found = train_plain(
        reference, tmp_path / "run", split, f"{flags} --clip-norm 0 --max-update 30"
    )
    assert_same_updates(found, rows(reference / f"trace/updates{name}.jsonl"), **tolerances)
    expected = converted(reference, f"final{name}.safetensors", tmp_path)
    torch.testing.assert_close(stored(tmp_path / "run", "model"), expected, rtol=0, atol=weights)


@split_and_unsplit
@pytest.mark.slow
def test_accumulation_and_clipping(reference, split, tmp_path):
    found = train_plain(reference, tmp_path, split, f"{ACCUMULATED} --max-update 50")
    assert_same_updates(found, rows(reference / "trace/updates_freq2_clip.jsonl")[:50], **USUAL)


@split_and_unsplit
@pytest.mark.slow
def test_accumulation_and_clipping_across_an_epochs_end(reference, split, tmp_path, float64):
    """From update 52 the trace's own rounding uses up the tolerance, so ours must add none."""
    found = train_plain(reference, tmp_path, split, f"{ACCUMULATED} --max-update 70")
    assert_same_updates(found, rows(reference / "trace/updates_freq2_clip.jsonl"), **LONG)


@split_and_unsplit
def test_resuming_with_adams_state(reference, split, tmp_path):
    start = ("--restore-file", "final.pt")
    found = train_plain(reference, tmp_path, split, "--max-update 40 --no-save", start)
    assert_same_updates(found, rows(reference / "trace/updates_resumed.jsonl"), **USUAL)


@split_and_unsplit
def test_updates_of_the_pipeline_architecture(reference, split, tmp_path):
    """In update 3 one input of a ReLU is 7.7e-8, and rounding decides on which side it falls.

    Up to there the usual tolerance holds. Adam makes 5e-4 bits of that gradient by update 30.
    """
    folder = reference / "pipeline"
    start = with_weights(folder / "model.pt", folder / "init.safetensors", tmp_path)
    placement = f"{SPLIT_PIPELINED} --pipeline-chunks 16" if split else ""
    flags = f"{PIPELINED} {TRACE} {placement} --max-update 30 --no-save".split()
    found = train(reference / "data-bin", tmp_path / "run", *flags, "--finetune-from-model", start)
    expected = rows(folder / "updates.jsonl")
    assert_same_updates(found[:3], expected[:3], **USUAL)
    assert_same_updates(found, expected, loss=2e-3, gnorm=0.05)


@split_and_unsplit
@pytest.mark.slow
def test_the_pipelined_checkpoints_nll_of_each_sentence(reference, split, tmp_path):
    """With one sentence an update and a rate of 0, the log gives each sentence's own figure."""
    folder = reference / "pipeline"
    expected = json.loads((folder / "test_nll.json").read_text())
    flags = f"""{PIPELINED} {TRACE} {SPLIT_PIPELINED if split else ""} --no-save
        --train-subset test --batch-size 1 --lr 0 --max-epoch 1""".split()
    model = folder / "model.pt"
    found = train(reference / "data-bin", tmp_path, *flags, "--finetune-from-model", model)

    targets = (reference / "text/test.bpe.en").read_text("utf-8").splitlines()
    lengths = [len(line.split()) + 1 for line in targets]
    theirs = sorted(zip(lengths, expected["sentence_nll_nats"], strict=True))
    ours = sorted((row["wpb"], row["nll_loss"] * row["wpb"] * math.log(2)) for row in found)
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("subset", "split"), [("valid", False), ("valid", True), ("test", True)])
def test_validation_loss_and_bleu(reference, subset, split):
    expected = json.loads((reference / f"trained/validate_{subset}.json").read_text("utf-8"))
    flags = f"--split {subset} --beam 5 {SEARCH} --detok moses {SPLIT if split else ''}".split()
    found = evaluate(reference / "data-bin", "--path", reference / "trained/model.pt", *flags)
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert found["nll_loss"] == pytest.approx(expected["nll_loss"], abs=1e-5)
    assert found["bleu"] == pytest.approx(expected["bleu"], abs=1e-9)


@split_and_unsplit
@pytest.mark.parametrize(
    ("name", "flags"), [("beam5", "--beam 5"), ("beam4_lenpen0.6", "--beam 4 --lenpen 0.6")]
)
def test_every_hypothesis(reference, name, flags, split):
    printed = (reference / f"trained/{name}_bsz1.txt").read_text("utf-8").splitlines()
    cells = [line.split("\t") for line in printed if line.startswith("H-")]
    expected = [text for _, _, text in sorted(cells, key=lambda row: int(row[0][2:]))]
    assert len(expected) == 100
    flags = f"{flags} {SEARCH} --cpu {SPLIT if split else ''}".split()
    flags += ["--path", reference / "trained/model.pt", "--input", reference / "text/test.bpe.de"]
    assert in_process("translate", reference / "data-bin", *flags).stdout.splitlines() == expected
