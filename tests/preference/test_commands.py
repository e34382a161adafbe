"""Training on preferences through the command line."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

from pipetrain.runtime.engine import Engine
from tests.chat_tokenizers import save_chat_tokenizer
from tests.command import in_process, metrics, pipetrain
from tests.decoders import save_decoder
from tests.preference.corpus import replace_line, write_preferences
from tests.pretrained.made_up import save_model
from tests.toy import TOY, contents, corpora, history, tensors

ROOT = Path(__file__).parents[2]
both_methods = pytest.mark.parametrize("method", ["cpo", "dpo"])
SHORT = ["--cpu", "--batch-size", 8, "--lr", 0.003, "--log-interval", 1, "--max-update", 4]
SHORT += ["--lr-scheduler", "fixed", "--warmup-updates", 0, "validation.eval_bleu=false"]


@pytest.fixture
def data(tmp_path):
    return write_preferences(tmp_path / "data")


@pytest.fixture
def base(toy_run, tmp_path):
    return shutil.copy(toy_run / "checkpoint_last.safetensors", tmp_path / "base.safetensors")


@pytest.fixture
def prefer(data, base, tmp_path):
    def run(method, *flags, name="run", status=0, command=in_process):
        start = ["--finetune-from-model", base, "--preference", method]
        return command(
            "train", data, *start, *SHORT, *flags, "--save-dir", tmp_path / name, status=status
        ).stderr

    return run


def assert_same_curve(one, other):
    for row, expected in zip(history(one), history(other), strict=True):
        assert row.pop("event") == expected.pop("event")
        if row["num_updates"] <= 1:  # DPO's first rewards are rounding errors around 0.
            del row["reward_accuracy"], expected["reward_accuracy"]
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-5)


@both_methods
def test_with_no_optional_flag_the_best_model_has_learned_the_preference(
    method, data, base, tmp_path
):
    run = tmp_path / "run"
    in_process(
        "train", data, "--finetune-from-model", base, "--preference", method, "--save-dir", run
    )
    first, *_, last = metrics(run, "valid")
    assert last["loss"] == last["best_loss"] < first["loss"]
    assert last["reward_margin"] > first["reward_margin"]
    if method == "dpo":
        assert first["loss"] == pytest.approx(1, abs=1e-5) and last["reward_accuracy"] > 0.5
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["model"]["dropout"] == config["optimization"]["label_smoothing"] == 0
    scores = json.loads(in_process("evaluate", "--path", run, "--split", "valid", "--json").stdout)
    assert scores["loss"] == pytest.approx(last["nll_loss"], rel=1e-4)


def test_training_raises_the_accuracy_on_a_preference_that_the_model_lacks(prefer, data, tmp_path):
    for split in ("train", "valid"):
        good, bad = data / f"{split}.en", data / f"{split}.rejected.en"
        bad.write_text(good.read_text())
        good.write_text("".join(f"H {line}\n" for line in bad.read_text().splitlines()))
    for method in ("cpo", "dpo"):
        prefer(method, "--max-update", 27, "--lr", 0.01, name=method)
        first, *_, last = metrics(tmp_path / method, "valid")
        assert first["reward_accuracy"] <= 0.5 and last["reward_accuracy"] > 0.9


@pytest.mark.slow
@both_methods
def test_any_split_gives_the_same_curve(method, prefer, tmp_path):
    flags = ["--update-freq", 2, "--lora-rank", 2]
    prefer(method, *flags, name="whole")
    prefer(
        method,
        *flags,
        "--pipeline-devices",
        "0,1",
        "--pipeline-balance",
        "3,3",
        "--pipeline-chunks",
        3,
    )
    assert_same_curve(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--pipeline-backend rpc --pipeline-balance 3,3 --update-freq 2 --pipeline-schedule gpipe",
        "--pipeline-backend native --pipeline-balance 3,3 --data-parallel 2",
        "--pipeline-devices 0,1 --update-freq 2 --pipeline-schedule zero_bubble",
    ],
)
def test_backends_and_replicas_give_the_same_curve(flags, prefer, tmp_path):
    prefer("dpo", "--update-freq", 2, name="whole")
    prefer("dpo", *flags.split(), command=pipetrain)
    assert_same_curve(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    "flags",
    [[], pytest.param(["--lora-rank", 2, "--dropout", 0.1, "--use-ema"], marks=pytest.mark.slow)],
)
def test_dpo_resumes_exactly_without_its_starting_model(flags, prefer, base, tmp_path):
    prefer("dpo", *flags, name="whole")
    prefer("dpo", *flags, "--max-update", 2)
    base.unlink()
    assert "starting model" not in prefer("dpo", *flags)
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0
    )
    assert history(tmp_path / "run", "train_inner") == history(tmp_path / "whole", "train_inner")


def test_a_signal_during_the_reference_pass_loses_nothing(prefer, base, tmp_path, monkeypatch):
    prefer("dpo", name="whole")
    calls, evaluate_rows = [], Engine.evaluate_rows

    def interrupting(engine, batches):
        calls.append(batches)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return evaluate_rows(engine, batches)

    monkeypatch.setattr(Engine, "evaluate_rows", interrupting)
    prefer("dpo", status=128 + signal.SIGTERM)
    base.unlink()
    assert "scoring 40 pairs of train" in prefer("dpo")
    assert len(calls) == 9 + 2
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0
    )
    assert history(tmp_path / "run") == history(tmp_path / "whole")


@pytest.mark.parametrize("name", ["train.rejected.en", "valid.en"])
def test_dpo_refuses_to_resume_on_pairs_that_its_starting_model_never_scored(name, prefer, data):
    prefer("dpo", "--max-update", 1)
    replace_line(data / name, 3, "A B C")
    assert f"lacks those of {name[:5]}" in prefer("dpo", status=2)


def test_dpo_refuses_to_resume_with_other_rounding_than_its_scores_have(prefer):
    prefer("dpo", "--lora-rank", 2, "--max-update", 1)
    error = prefer("dpo", "--lora-rank", 2, "--quantize", "int8", status=2)
    assert "scores under --quantize none" in error


def test_a_run_keeps_its_preference(prefer, data, tmp_path):
    prefer("cpo", "--max-update", 1)
    before = tensors(run := tmp_path / "run")
    for other in ("dpo", "none"):
        assert "holds a run with --preference cpo" in prefer(other, status=2)
    torch.testing.assert_close(tensors(run), before)
    in_process("train", "--save-dir", run, "--max-update", 2)
    assert "reward_margin" in metrics(run, "train_inner")[-1]


@pytest.mark.slow
def test_an_ordinary_run_is_restored_into_another_folder_and_never_overwritten(
    train, data, tmp_path
):
    train("--max-update", 2, "--label-smoothing", 0.1, data=data)
    last, more = (
        tmp_path / "run" / "checkpoint_last.safetensors",
        ["--preference", "dpo", "--max-update", 4],
    )
    before = contents(last.parent)[last]
    refusal = in_process("train", "--save-dir", last.parent, *more, status=2).stderr
    assert "without --preference" in refusal and last.read_bytes() == before
    in_process("train", "--restore-file", last, "--save-dir", tmp_path / "next", *more)
    assert metrics(tmp_path / "next", "train_inner")[0]["loss"] == pytest.approx(1, abs=1e-5)


def test_without_rejected_validation_text_bleu_picks_among_trained_models(data, base, tmp_path):
    (data / "valid.rejected.en").unlink()
    run, flags = tmp_path / "run", ["--preference", "dpo", "--max-epoch", 1]
    in_process("train", data, "--finetune-from-model", base, *flags, "--save-dir", run)
    (row,) = metrics(run, "valid")
    assert row["loss"] == row["nll_loss"] and row["best_bleu"] == row["bleu"]
    assert row["num_updates"] > 0 and "reward_accuracy" not in row


@pytest.mark.slow
def test_dpo_on_a_mixture_starts_at_one_bit_for_every_batch(base, data, tmp_path):
    other = write_preferences(tmp_path / "other", ["train"], train=20, seed=1)
    entries = corpora([{"path": str(data), "weight": 1}, {"path": str(other), "weight": 3}])
    flags = ["-s", "de", "-t", "en", "--preference", "dpo", "--lr", 0, "--max-update", 14]
    in_process(
        "train",
        entries,
        "--finetune-from-model",
        base,
        *SHORT,
        *flags,
        "--save-dir",
        tmp_path / "run",
    )
    rows = metrics(tmp_path / "run", "train_inner")
    assert rows[-1]["epoch"] == 2
    assert [row["reward_margin"] for row in rows] == pytest.approx([0] * 14, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("profiles", [False, True])
def test_the_plan_counts_the_rejected_side_in_a_batch_and_not_as_words(profiles, data, base):
    def tokens(*flags):
        flags += ("--finetune-from-model", base, "--cpu", "--max-tokens", 128)
        text = in_process(
            "plan", *([data] if profiles else ["--sentence-length", 8]), *flags
        ).stdout
        return int(re.search(r"an update of (\d+) target tokens", text)[1])

    assert tokens("--preference", "dpo") == pytest.approx(tokens() / 2, rel=0.25 * profiles)


def assert_dpo_starts_at_one_bit_and_learns(data, run, *flags):
    flags += ("--preference", "dpo", "--max-update", 9, "-s", "de", "-t", "en", "--save-dir", run)
    in_process("train", data, *SHORT, *flags)
    assert metrics(run, "train_inner")[0]["loss"] == pytest.approx(1, abs=1e-3)
    assert metrics(run, "valid")[-1]["loss"] < 0.99


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-rank 4 --quantize nf4",
        pytest.param("--pipeline-balance 2,3 --pipeline-devices 0,1", marks=pytest.mark.slow),
        pytest.param(
            "--cpu=false --pipeline-balance 2,3 --pipeline-devices 0,1 --pipeline-share-devices",
            marks=[pytest.mark.gpu, pytest.mark.slow],
        ),
    ],
)
def test_a_decoder_only_model(flags, data, tmp_path):
    tokenizer = save_chat_tokenizer(model := tmp_path / "model")
    save_decoder(
        "llama", model, tokenizer, {"vocab_size": len(tokenizer), "attention_dropout": 0.3}
    )
    flags = ["--finetune-from-model", model, "--bf16=false", *flags.split()]
    assert_dpo_starts_at_one_bit_and_learns(data, tmp_path / "run", *flags)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dropout"), [("t5", "dropout_rate"), ("marian", "dropout")])
def test_a_pretrained_encoder_decoder_trains_without_its_dropout(kind, dropout, data, tmp_path):
    model = save_model(kind, tmp_path / "model", changes={dropout: 0.3})
    assert_dpo_starts_at_one_bit_and_learns(data, tmp_path / "run", "--finetune-from-model", model)


@pytest.mark.slow
def test_a_model_from_a_factory(train, data, tmp_path):
    factory = ["--model-factory", f"{ROOT}/recipes/examples/seq2seq.py:build"]
    train(*factory, "--max-update", 9, name="base")
    flags = [*TOY, *factory, "--dropout", 0, "--finetune-from-model", tmp_path / "base"]
    assert_dpo_starts_at_one_bit_and_learns(data, tmp_path / "run", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preference dpo", "Add --finetune-from-model MODEL, or use --preference cpo"),
        ("--preference cpo --label-smoothing 0.1", "Give --label-smoothing 0"),
        ("--preference cpo --rdrop-alpha 1", "Give --rdrop-alpha 0"),
        ("--preference-beta 0.5", "Add --preference"),
        ("--preference cpo --preference-beta 0", "--preference-beta"),
    ],
)
def test_settings_without_a_meaning_are_refused(flags, message, train, data):
    assert message in train(*flags.split(), "--max-update", 1, data=data, status=2)
