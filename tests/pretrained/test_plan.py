"""`plan` from a model's config alone."""

import json

import pytest
import transformers

from pipetrain.profiling import bench
from pipetrain.runtime.memory import peak_memory_bytes
from tests.command import in_process
from tests.tiny import without_kernels

GIB = 2**30
NLLB_3B = {
    **{"vocab_size": 256206, "d_model": 2048, "encoder_layers": 24, "decoder_layers": 24},
    **{
        "encoder_ffn_dim": 8192,
        "decoder_ffn_dim": 8192,
        "encoder_layerdrop": 0,
        "decoder_layerdrop": 0,
    },
}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0.0)


def test_whether_and_how_nllb_3b_fits(tmp_path):
    transformers.M2M100Config(**NLLB_3B).save_pretrained(tmp_path)
    plan = ["plan", "--finetune-from-model", tmp_path, "--cpu", "--bf16", "--pipeline-chunks", 16]
    plan += ["--pipeline-memory-cap", 24, "--json", "--pipeline-devices"]
    before = peak_memory_bytes("cpu")
    peaks = [
        lane["peak_bytes"] for lane in json.loads(in_process(*plan, "0,1,2,3").stdout)["lanes"]
    ]
    # A weight, its gradient and two moments in float32, and a copy in bfloat16.
    assert len(peaks) == 4 and max(peaks) < 24 * GIB and sum(peaks) > 18 * 3.34e9
    assert "does not fit" in in_process(*plan, "0,1", status=2).stderr
    (lane,) = json.loads(in_process(*plan, "0", "--lora-rank", 8, "--frozen-bf16").stdout)["lanes"]
    assert 2 * 3.34e9 < lane["peak_bytes"] < 10 * GIB
    assert peak_memory_bytes("cpu") - before < GIB


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2], ["--bf16", "--freeze", "encoder"]])
def test_an_estimate_has_the_memory_of_a_profile(flags, saved, tmp_path, monkeypatch):
    for lang in ("de", "en"):
        (tmp_path / f"train.{lang}").write_text(("a " * 11 + "\n") * 32)
    plan = ["plan", "--finetune-from-model", saved("flan-t5"), "--cpu", "--batch-size", 16, *flags]
    plan += ["--pipeline-balance", "4,5", "--pipeline-chunks", 2, "--dropout", 0.1, "--json"]

    def peaks(*more):
        return [lane["peak_bytes"] for lane in json.loads(in_process(*plan, *more).stdout)["lanes"]]

    estimate, data = peaks("--sentence-length", 12), [tmp_path, "-s", "de", "-t", "en"]
    assert sum(peaks(*data)) < sum(estimate)
    without_kernels(monkeypatch)  # It is for a GPU, which runs none of them.
    assert estimate == pytest.approx(peaks(*data), rel=0.15)
