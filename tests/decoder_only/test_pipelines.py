"""Decoder-only models on every backend and schedule, through the command line."""

import json
import shutil

import pytest
import torch

from tests.chat_tokenizers import save_chat_tokenizer
from tests.command import in_process, metrics, pipetrain
from tests.decoders import save_decoder
from tests.toy import history, tensors

LANGS = ["--cpu", "-s", "de", "-t", "en"]
SEARCH = ["--beam", 2, "--max-len-a", 0, "--max-len-b", 6]
TRAIN = [*LANGS, *SEARCH, "--lr", 0.003, "--batch-size", 8, "--log-interval", 1, "--bf16=false"]
SPLIT = ["--pipeline-balance", "2,2,1", "--pipeline-devices", "0,1,0"]
slow = pytest.mark.slow


def save(kind, style, folder, **options):
    return save_decoder(kind, folder, save_chat_tokenizer(folder, style), **options)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save("gemma3_text", "gemma", tmp_path_factory.mktemp("gemma"), deviation=0.1)


def fine_tuning(toy, model):
    flags = ["--max-update", 4, "--pipeline-chunks", 3, "--eval-bleu", "--dropout", 0.1]
    return ["train", toy, *TRAIN, "--finetune-from-model", model, *flags]


@pytest.fixture(scope="module")
def unsplit(toy, gemma, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsplit")
    in_process(*fine_tuning(toy, gemma), "--save-dir", folder)
    return folder


@pytest.mark.parametrize(
    ("backend", "schedule", "recompute"),
    [
        ("streams", "zero_bubble", "never"),
        ("streams", "gpipe", "always"),
        pytest.param("native", "1f1b", "always", marks=slow),
        pytest.param("native", "gpipe", "never", marks=slow),
        pytest.param("native", "zero_bubble", "never", marks=slow),
        pytest.param("rpc", "1f1b", "never", marks=slow),
        pytest.param("rpc", "zero_bubble", "always", marks=slow),
    ],
)
def test_every_split_fine_tunes_as_one_lane_does(
    backend, schedule, recompute, toy, gemma, unsplit, tmp_path
):
    flags = ["--pipeline-backend", backend, "--pipeline-schedule", schedule, *SPLIT]
    flags += ["--pipeline-checkpoint", recompute, "--save-dir", tmp_path]
    (in_process if backend == "streams" else pipetrain)(*fine_tuning(toy, gemma), *flags)
    for row, expected in zip(history(tmp_path), history(unsplit), strict=True):
        assert row.pop("event") == expected.pop("event")
        assert row == pytest.approx(expected, rel=1e-4)


def test_a_stopped_run_resumes_exactly_without_its_base(toy, gemma, tmp_path):
    base = shutil.copytree(gemma, tmp_path / "base")
    run = [*fine_tuning(toy, base), *SPLIT, "--lora-rank", 2, "--lr-scheduler", "fixed"]
    in_process(*run, "--save-dir", tmp_path / "whole")
    in_process(*run, "--save-dir", tmp_path / "parts", "--max-update", 2)
    shutil.rmtree(base)
    in_process(*run, "--save-dir", tmp_path / "parts")
    expected = tensors(tmp_path / "whole")
    torch.testing.assert_close(tensors(tmp_path / "parts"), expected, rtol=0, atol=0)


def test_evaluate_gives_the_scores_of_validation_and_so_does_an_ensemble_of_copies(unsplit):
    last, validated = unsplit / "checkpoint_last.safetensors", metrics(unsplit, "valid")[-1]
    for model in (last, f"{last}:{last}"):
        flags = ["--path", model, "--split", "valid", "--json", "--cpu", *SPLIT]
        scores = json.loads(in_process("evaluate", *flags).stdout)
        assert scores["nll_loss"] == pytest.approx(validated["nll_loss"], rel=1e-5)
        assert scores["bleu"] == pytest.approx(validated["bleu"])


@pytest.mark.parametrize("frozen", ["embeddings", "decoder.0,decoder.*.attention"])
def test_frozen_weights_stay(frozen, toy, gemma, tmp_path):
    run = [
        *fine_tuning(toy, gemma),
        "--freeze",
        frozen,
        "--disable-validation",
        "--eval-bleu=false",
    ]
    in_process(*run, "--max-update", 1, "--save-dir", tmp_path / "one")
    in_process(*run, "--max-update", 2, "--save-dir", tmp_path / "two")
    one, two = tensors(tmp_path / "one"), tensors(tmp_path / "two")
    same = {key for key in one if key.startswith("model/") and torch.equal(one[key], two[key])}
    assert ("model/target_embedding.weight" in same) == (frozen == "embeddings")
    assert ("model/decoder.2.attention.qkv.weight" in same) == (frozen != "embeddings")
    assert "model/decoder.2.feed_forward.expand.weight" not in same


def test_there_is_no_encoder_to_freeze(toy, gemma, tmp_path):
    flags = ["--freeze", "encoder", "--save-dir", tmp_path]
    error = in_process(*fine_tuning(toy, gemma), *flags, status=2).stderr
    assert "Expected decoder, embeddings, or" in error


def test_layerdrop_is_the_decoders(toy, gemma, unsplit, tmp_path):
    run = [*fine_tuning(toy, gemma), "--save-dir", tmp_path]
    assert "no encoder" in in_process(*run, "--encoder-layerdrop", 0.9, status=2).stderr
    in_process(*run, "--decoder-layerdrop", 0.9)
    losses = [metrics(folder, "train_inner")[0]["loss"] for folder in (tmp_path, unsplit)]
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


def test_a_plan_from_shapes_counts_every_prompt_in_full(gemma):
    """Its made-up prompts must not have a beginning in common, which would take no memory."""

    def peak(sentences):
        flags = ["--batch-size", sentences, "--max-tokens", 9999, "--pipeline-chunks", 1, "--json"]
        plan = json.loads(in_process("plan", "--finetune-from-model", gemma, *flags).stdout)
        return plan["lanes"][0]["peak_bytes"]

    # A chunk of one sentence shares nothing, so the first difference is a whole pair's.
    assert (peak(9) - peak(1)) / (peak(2) - peak(1)) == pytest.approx(8, rel=0.1)
