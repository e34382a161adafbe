"""The commands that a fairseq user brings along, and iwslt.yaml, with the models made tiny."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pipetrain.data.datasets import iwslt14
from tests.command import in_process, metrics, pipetrain
from tests.data.corpora import PAIRS, iwslt_archive, write_corpus
from tests.fairseq.parity import FIXTURES
from tests.toy import write_toy

TINY = """--encoder-embed-dim 16 --decoder-embed-dim 16 --encoder-ffn-embed-dim 16
    --decoder-ffn-embed-dim 16"""
SHALLOW = f"{TINY} --encoder-layers 1 --decoder-layers 1"
IWSLT = """--share-decoder-input-output-embed --optimizer adam --adam-betas '(0.9, 0.98)'
    --clip-norm 0.0 --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --dropout 0.3
    --weight-decay 0.0001 --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --max-tokens 4096 --eval-bleu --eval-bleu-args '{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}'
    --eval-bleu-detok moses --eval-bleu-remove-bpe --eval-bleu-print-samples
    --best-checkpoint-metric bleu --maximize-best-checkpoint-metric"""
PIPELINE = f"""--arch transformer_iwslt_de_en_pipeline_parallel {IWSLT} --pipeline-model-parallel
    --pipeline-balance '[1,3,5,3,3,1]' --pipeline-devices '[0,1,0,2,3,0]' --pipeline-chunks 16
    --distributed-world-size 1 --distributed-no-spawn --disable-validation --max-epoch 1"""
WMT = """--arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam
    --adam-betas '(0.9, 0.98)' --clip-norm 0.0 --lr 0.0005 --lr-scheduler inverse_sqrt
    --warmup-updates 4000 --warmup-init-lr 1e-07 --dropout 0.3 --weight-decay 0.0
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 3584 --fp16"""
TEXT = "--trainpref text/train --validpref text/valid --testpref text/test --destdir bin"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, status=0):
    return in_process(*shlex.split(line), status=status)


@pytest.mark.parametrize("validate", [False, True])
def test_the_published_pipeline_command(validate, tmp_path):
    flags = shlex.split(f"{PIPELINE} {TINY} --cpu")
    if validate:
        flags.remove("--disable-validation")
    (in_process if validate else pipetrain)("train", FIXTURES / "separate", *flags)

    folder = tmp_path / "checkpoints"
    [epoch] = metrics(folder, "train")
    assert round(epoch["bsz"] * epoch["num_updates"]) == 600
    assert ["bleu" in row for row in metrics(folder, "valid")] == [True] * validate
    assert (folder / "checkpoint_last.safetensors").exists()
    assert (folder / "checkpoint_best.safetensors").exists() == validate


def test_fairseqs_iwslt14_commands(tmp_path):
    write_corpus(tmp_path / "text", train=PAIRS[:50], valid=PAIRS[50:53], test=PAIRS[53:55])
    run(f"prepare --source-lang de --target-lang en {TEXT} --workers 20 --bpe none")
    run(f"train bin --arch transformer_iwslt_de_en {IWSLT} {SHALLOW} --max-epoch 2")
    assert [("bleu" in row) for row in metrics("checkpoints", "valid")] == [True, True]
    best = "checkpoints/checkpoint_best.safetensors"
    scores = run(f"evaluate bin --path {best} --batch-size 128 --beam 5 --remove-bpe").stdout
    assert "| 2 sentences" in scores


def test_fairseqs_wmt_commands(tmp_path):
    write_corpus(tmp_path / "text", train=PAIRS[:50], valid=PAIRS[50:53], test=PAIRS[53:55])
    words = "--nwordssrc 32768 --nwordstgt 32768 --joined-dictionary"
    run(f"prepare --source-lang en --target-lang de {TEXT} {words} --workers 20 --bpe none")
    run(f"train bin {WMT} {SHALLOW} --update-freq 16 --max-update 2")
    rates = [row["lr"] for row in metrics("checkpoints", "train")]
    assert rates == pytest.approx([1e-7 + done * (5e-4 - 1e-7) / 4000 for done in (1, 2)])
    epochs = sorted(tmp_path.glob("checkpoints/checkpoint[0-9]*"))[-2:]
    in_process("average", *epochs, "--output", "mean.safetensors")
    search = "--beam 4 --lenpen 0.6 --remove-bpe --max-len-b 10"
    assert "| 2 sentences" in run(f"evaluate bin --path mean.safetensors {search}").stdout


@pytest.mark.parametrize("name", ["iwslt", "iwslt_rdrop"])
@pytest.mark.slow
def test_iwslt_yaml_prepares_an_archive_and_trains(name, reference_data, tmp_path):
    archive = iwslt_archive(reference_data, tmp_path / "de-en.tgz", segments=2)
    command = f"train --config {name}.yaml {SHALLOW} --lr 1e-2 --warmup-updates 1"
    run(f"{command} --from {archive} --max-epoch 2")
    archive.unlink()
    run(f"{command} --max-epoch 3")
    first, _, last = metrics(f"checkpoints/{name}", "valid")
    assert last["loss"] < first["loss"]
    assert "bleu" in last


def run_recipe(name, text, flags):
    done = subprocess.run(
        [Path(__file__).parents[2] / "recipes" / name, text, *flags.split()],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_student_recipe_learns_from_paraphrases_and_then_the_references(tmp_path):
    text = write_toy(tmp_path / "my text", train=60, valid=3, test=4)
    flags = f"{SHALLOW} --encoder-attention-heads 2 --decoder-attention-heads 2"
    flags += " --warmup-updates 1 --lr 2e-2 --max-epoch 30 --validate-interval 30"
    run(f"train '{text}' -s en -t de --save-dir checkpoints/t5_multi30k {flags}")
    Path("data").mkdir()
    Path("data/paraphrases.en").write_text("from an earlier run\n")
    assert "| 4 sentences" in run_recipe("t5_student.sh", text, flags)
    assert "translated 120 sentences" in Path("checkpoints/t5_student_taught/train.log").read_text()
    last = Path("checkpoints/t5_student/train.log").read_text()
    assert "weights of checkpoints/t5_student_taught" in last and "kept 60 of 60" in last


@pytest.mark.slow
def test_the_best_tiny_recipe_goes_from_both_directions_to_a_score(tmp_path):
    text = write_corpus(tmp_path / "my text", train=PAIRS[:50], valid=PAIRS[50:53])
    for lang in ("de", "en"):
        shutil.copy(text / f"valid.{lang}", text / f"test.2016.{lang}")
    flags = f"{SHALLOW} --both-directions-epochs 1 --rdrop-start-epoch 2 --max-epoch 2"
    flags += " --warmup-updates 1 --max-len-b 4"
    assert "| 3 sentences" in run_recipe("multi30k_tiny_best.sh", text, flags)
    both, one = metrics("checkpoints/multi30k_tiny_best", "train")
    assert (both["bsz"], one["bsz"]) == (100, 50)
    assert both["rdrop_kl_loss"] == 0 < one["rdrop_kl_loss"]


def test_iwslt_yaml_says_how_to_do_without_a_network(monkeypatch, tmp_path):
    with socket.socket() as deaf:  # Bound but not listening, so it refuses.
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/de-en.tgz"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(iwslt14, "URL", url)
        message = run("train --config iwslt.yaml", status=2).stderr
    assert f"On a machine with a network, download {url}" in message
    assert "--from de-en.tgz" in message
    assert not (tmp_path / "data/iwslt14/pipetrain.json").exists()
