"""--quantize through the command line."""

import json
import shutil

import pytest
import torch
import transformers

from pipetrain import Translator
from pipetrain.loading.models import open_model
from pipetrain.profiling import bench
from pipetrain.training.updater import Updater
from tests.checkpoints.test_frozen import STOPPED, assert_same, frozen_files, signal_in
from tests.command import in_process, pipetrain
from tests.export.models import export
from tests.pretrained.test_commands import SPLIT, TRAIN, lines_of, translate
from tests.pretrained.test_tuning import LORA, PLAIN
from tests.tiny import whole
from tests.toy import history, tensors

NF4 = ["--quantize", "nf4"]
LAST = "checkpoint_last.safetensors"
GIB = 2**30


def evaluate(model, *flags):
    flags = ["--path", model, "--split", "valid", "--json", *flags]
    short = ["--max-len-a", 0, "--max-len-b", 6]
    return json.loads(in_process("evaluate", *flags, *short).stdout)


def weights_of(model):
    return whole(open_model(model).weights)


def test_a_stopped_run_resumes_without_its_base_and_decodes_as_it_validated(tune, saved, tmp_path):
    base = shutil.copytree(saved("flan-t5"), tmp_path / "base")
    flags = [*LORA, *NF4, *SPLIT, "--lr", 0.02, "--dropout", 0.1, "--add-tokens", "ж"]
    flags += ["validation.eval_bleu=true", "--max-len-a", 0, "--max-len-b", 6]
    unbroken = tune(base, *flags, name="unbroken")
    with signal_in(Updater, "update", 2):
        tune(base, *flags, status=STOPPED)
    assert frozen_files(tmp_path / "run")
    shutil.rmtree(base)
    run = tune(base, *flags)
    assert_same(tensors(run), tensors(unbroken))

    valid, scores = history(run, "valid")[-1], evaluate(run / LAST)
    assert [scores["loss"], scores["bleu"]] == pytest.approx([valid["loss"], valid["bleu"]], 1e-5)


@pytest.fixture
def base(saved, tmp_path):
    """A model that is stored in bfloat16."""
    folder = shutil.copytree(saved("bart"), tmp_path / "base")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def test_a_model_that_is_stored_in_bf16_is_frozen_in_bf16(base, saved, toy):
    def freezes_in_bf16(model, *flags):
        command = ["train", toy, "--finetune-from-model", model, "--print-config", *flags]
        return "frozen_bf16: true" in in_process(*command).stdout

    assert freezes_in_bf16(base, "--bf16", *LORA)
    assert not freezes_in_bf16(saved("bart"), "--bf16", *LORA)
    for flags in [], [*LORA, *NF4], [*LORA, "--frozen-bf16=false"]:
        assert not freezes_in_bf16(base, "--bf16", *flags)


@pytest.mark.slow
def test_unfreezing_everything_ends_the_quantising(tune):
    tune("marian", "--freeze", "encoder", *NF4, "--max-update", 1)
    run = tune("marian", "--freeze", "none", "--max-update", 2)
    assert "exp_avg/encoder.0.attention.qkv.weight" in tensors(run)


def test_a_run_stores_and_exports_the_original_weights(tune, base, toy, tmp_path):
    run = tune(base, *LORA, *NF4, "--lr", 0.02, "--lora-alpha", 6)
    originals, stored = weights_of(base), tensors(run)
    assert_same({key: stored[key].float() for key in originals}, originals)
    matrices = [key for key in originals if key.endswith("weight") and originals[key].dim() == 2]
    assert {stored[key].dtype for key in matrices} == {torch.bfloat16}

    exported = export(run / LAST, "huggingface", tmp_path / "exported")
    merged, layer = weights_of(exported), "model/decoder.1.feed_forward.contract"
    change = 3 * stored[f"{layer}.lora.up"] @ stored[f"{layer}.lora.down"]
    assert change.abs().max() > 1e-3
    torch.testing.assert_close(merged[f"{layer}.weight"], originals[f"{layer}.weight"] + change)
    export(run / LAST, "peft", tmp_path / "adapter")
    table = "model/source_embedding.weight"
    assert merged[table].equal(originals[table])

    plain, as_trained = evaluate(run / LAST, "--quantize", "none"), evaluate(run / LAST)
    assert evaluate(exported, toy, "-s", "de", "-t", "en")["loss"] == pytest.approx(
        plain["loss"], 1e-5
    )
    assert as_trained["loss"] != pytest.approx(plain["loss"], 1e-4)
    further = tune(run / LAST, "--lr", 0, "--max-update", 1, name="further")
    assert history(further, "valid")[-1]["loss"] == pytest.approx(plain["loss"], 1e-5)
    in_process("average", run / LAST, run / LAST, "--output", mean := tmp_path / "mean.safetensors")
    assert evaluate(mean, toy)["loss"] == pytest.approx(as_trained["loss"], 1e-5)


@pytest.mark.slow
def test_a_run_that_trains_some_matrices_decodes_with_those_unquantised(tune):
    run = tune("marian", "--freeze", "encoder", *NF4, "--max-update", 1)
    validated = history(run, "valid")[-1]["loss"]
    assert evaluate(run / LAST)["loss"] == pytest.approx(validated, 1e-5)
    assert evaluate(run / LAST, *NF4)["loss"] != pytest.approx(validated, 1e-4)


def test_any_model_decodes_quantised(toy_run, toy):
    source = toy / "test.de"
    plain, small = translate(toy_run, source), translate(toy_run, source, "--quantize", "int8")
    assert sum(map(str.__eq__, plain, small)) >= 0.8 * len(plain)
    ensemble = f"{toy_run}:{toy_run}"
    assert translate(ensemble, source, "--quantize", "int8", "--pipeline-devices", "0,1") == small
    with Translator(toy_run, quantize="int8") as translator:
        assert translator.translate(lines_of(source)) == small
    losses = [evaluate(toy_run, "--quantize", kind)["loss"] for kind in ("none", "int8", "nf4")]
    assert 0 < abs(losses[1] - losses[0]) < abs(losses[2] - losses[0]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [["rpc"], ["native"], ["native", "pipeline.data_parallel=2"]], ids=str
)
def test_every_backend_trains_and_stores_alike(backend, tune, saved, toy, tmp_path):
    flags = [*LORA, *NF4, "--pipeline-devices", "0,1", "--pipeline-chunks", 2, "--cpu"]
    flags += ["--pipeline-balance", "[3,6]"]
    expected = tune("bart", *flags, "--update-freq", 2 if len(backend) > 1 else 1)
    flags += ["--finetune-from-model", saved("bart"), "--save-dir", run := tmp_path / "other"]
    for updates in (1, 3):
        more = ["--pipeline-backend", *backend, "--max-update", updates]
        pipetrain("train", toy, *TRAIN, *PLAIN, *flags, *more)
    found, wanted = (weights_of(folder / LAST) for folder in (run, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
    decoding = ["--path", run, "--split", "valid", "--json", "--pipeline-devices", "0,1"]
    scores = json.loads(pipetrain("evaluate", *decoding, "--pipeline-backend", backend[0]).stdout)
    assert scores["loss"] == pytest.approx(evaluate(run)["loss"], 1e-5)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "this run trains them all"),
        ("--freeze encoder_norm", "names none"),
        ("--lora-rank 2 --bf16 --frozen-bf16", "Drop one"),
    ],
)
def test_wrong_flags_are_refused(flags, said, tune):
    assert said in tune("t5", *NF4, *flags.split(), status=2)


def test_it_needs_a_model_to_start_from(train):
    assert "--finetune-from-model" in train(*NF4, "--freeze", "encoder", status=2)


def test_an_8b_model_fits_two_cards_of_12_gb(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0.0)
    sizes = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    transformers.Qwen3Config(eos_token_id=2, **sizes).save_pretrained(tmp_path)
    plan = ["plan", "--finetune-from-model", tmp_path, "--lora-rank", 16, "--cpu", "--bf16"]
    plan += ["--pipeline-devices", "0,1", "--pipeline-balance", "[20,18]", "--pipeline-chunks", 4]
    plan += ["--pipeline-memory-cap", 12e9 / GIB, "--json"]
    peaks = [lane["peak_bytes"] for lane in json.loads(in_process(*plan, *NF4).stdout)["lanes"]]
    assert max(peaks) < 12e9 and sum(peaks) > 0.56 * 8.19e9
    decoding = json.loads(in_process("plan", "--path", tmp_path, *NF4, "--json").stdout)
    assert 0.56 * 8.19e9 < decoding["lanes"][0]["weight_bytes"] < 0.6 * 8.19e9


def test_a_mean_is_not_rounded_to_the_bits_of_a_frozen_matrix(tune, base, tmp_path):
    runs = tune(base, name="full"), tune(base, "--freeze", "encoder", *NF4)
    in_process("average", *runs, "--output", tmp_path / "mean.safetensors")
    full, frozen = map(weights_of, runs)
    expected = {key: (full[key] + frozen[key]) / 2 for key in full}
    torch.testing.assert_close(weights_of(tmp_path / "mean.safetensors"), expected)
