"""What `train` does when the command leaves the settings to it."""

import math
import shlex

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.cli.run_settings import run_settings
from pipetrain.config import ConfigRequest
from pipetrain.config.recipe import DeviceTraits, default_recipe
from pipetrain.data.size import CorpusSize
from pipetrain.schema import ModelConfig
from pipetrain.schema.origin import HuggingFaceDetails
from tests.command import in_process
from tests.fairseq.parity import FIXTURES
from tests.toy import history, tensors, write_toy

MULTI30K = CorpusSize(29_000, 3_800_000, True, False)
FAIRSEQ = "--arch transformer --optimizer adam --max-tokens 4096"


def printed(*arguments):
    words = [word for argument in arguments for word in shlex.split(str(argument))]
    return yaml.safe_load(in_process("train", *words, "--print-config").stdout)


def chosen(size=MULTI30K, device=None, base=None, **flags):
    request = ConfigRequest.read(
        flags={key.replace("__", "."): value for key, value in flags.items()}
    )
    return request.config(default_recipe(request, size, device or DeviceTraits(), base).settings)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_obvious_command_ends_with_a_model_and_two_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("pipetrain.config.recipe._MAX_EPOCHS", 20)
    write_toy(tmp_path / "corpus", train=24, valid=3)
    shown = printed("corpus -s de -t en")
    log = in_process("train", "corpus", "-s", "de", "-t", "en").stderr
    assert log.count("default recipe tiny, for 24 pairs: ") == 1
    run = tmp_path / "checkpoints"
    names = sorted(path.name for path in run.glob("checkpoint*"))
    assert names == ["checkpoint_best.safetensors", "checkpoint_last.safetensors"]
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert all(stored[section] == shown[section] for section in ("model", "optimization", "data"))
    rows = history(run, "train")
    assert rows[0]["lr"] < max(row["lr"] for row in rows) and rows[-1]["lr"] == 0
    assert rows[-1]["nll_loss"] < rows[0]["nll_loss"] / 2
    assert all("bleu" in row for row in history(run, "valid"))
    assert "default recipe" not in in_process("train", "corpus", "-s", "de", "-t", "en").stderr


@pytest.mark.parametrize("rate", [1e-3, 5.0])
def test_fine_tuning_never_leaves_a_worse_model_as_the_best(rate, toy, toy_run, tmp_path):
    flags = ["--finetune-from-model", toy_run, "--max-update", 3, "--lr", rate, "--cpu"]
    in_process("train", toy, *flags)
    first, *_, last = history(tmp_path / "checkpoints", "valid")
    assert first["num_updates"] == 0 and last["best_bleu"] >= first["bleu"]
    if rate == 5.0:
        base, best = (
            tensors(run, "checkpoint_best") for run in (toy_run, tmp_path / "checkpoints")
        )
        assert all(best[key].equal(base[key]) for key in base if key.startswith("model/"))


def test_more_text_gets_a_larger_model_and_more_updates():
    sizes = [CorpusSize(pairs, 130 * pairs, True, False) for pairs in (4e3, 3e4, 3e5, 5e6)]
    configs = [chosen(size, DeviceTraits(True, 0)) for size in sizes]
    shapes = [(c.model.encoder_embed_dim, c.model.encoder_layers) for c in configs]
    assert shapes == sorted(set(shapes))
    seen = [c.optimization.max_epoch * size.pairs for c, size in zip(configs, sizes, strict=True)]
    assert seen == sorted(set(seen))
    assert chosen(sizes[-1]).model.encoder_embed_dim < shapes[-1][0]


def test_a_decoder_only_model_gets_a_rate_for_its_width_and_batches_that_fit():
    def recipe(width, device=None, **flags):
        pretrained = HuggingFaceDetails("qwen3").to_json()
        base = ModelConfig(encoder_embed_dim=width, pretrained=pretrained)
        return chosen(device=device, base=base, **flags)

    small, large = recipe(576), recipe(4096, DeviceTraits(True, 0), model__lora_rank=16)
    assert [c.optimization.lr for c in (small, recipe(4096), large)] == [1.3e-4, 1.9e-5, 1.9e-4]
    assert (small.optimization.label_smoothing, small.optimization.max_epoch) == (0, 1)
    assert (small.pipeline.chunks, large.pipeline.chunks) == (None, "auto")
    assert large.common.bf16 and not large.common.fp16
    assert recipe(4096, DeviceTraits(True, 0), pipeline__chunks=2).pipeline.chunks == 2


def test_bf16_is_taken_where_it_pays():
    assert chosen(device=DeviceTraits(True, 0)).common.bf16
    assert not chosen(device=DeviceTraits(True, 0), common__fp16=True).common.bf16
    assert not chosen(device=DeviceTraits(True, math.inf)).common.bf16
    assert not chosen(device=DeviceTraits(False, 256)).common.bf16
    assert chosen(device=DeviceTraits(False, 256), base=ModelConfig()).common.bf16


FLAGS = {
    "model.arch": ["transformer", "bart_base"],
    "model.encoder_embed_dim": [36, 512],
    "model.decoder_embed_dim": [64],
    "model.share_decoder_input_output_embed": [True],
    "model.dropout": [0.0],
    "data.batch_size": [8],
    "optimization.optimizer": ["adam", "adafactor"],
    "optimization.lr": [1e-4],
    "optimization.lr_scheduler": ["fixed", "inverse_sqrt", "cosine", "polynomial_decay"],
    "optimization.max_update": [1, 10**6],
    "optimization.max_epoch": [2],
    "validation.patience": [3],
    "validation.eval_bleu": [False],
    "checkpoint.keep_last_epochs": [2],
}


@settings(max_examples=25)
@given(
    st.fixed_dictionaries({}, optional={key: st.sampled_from(v) for key, v in FLAGS.items()}),
    st.integers(1, 10**8),
    st.booleans(),
)
def test_any_flag_overrides_it_and_the_run_still_ends(flags, pairs, shares):
    if "model.arch" in flags:
        flags.pop("model.encoder_embed_dim", None)
        flags.pop("model.decoder_embed_dim", None)
    size = CorpusSize(pairs, 100 * pairs, shares, False)
    config = chosen(size, **{key.replace(".", "__"): value for key, value in flags.items()})
    for name, value in flags.items():
        section, field = name.split(".")
        assert getattr(getattr(config, section), field) == value
    limits = config.optimization
    assert limits.max_update or limits.max_epoch or config.validation.patience > 0
    assert not limits.max_update or limits.warmup_updates <= limits.max_update
    assert config.checkpoint.no_epoch_checkpoints != ("checkpoint.keep_last_epochs" in flags)


def test_fairseqs_commands_and_configs_with_a_recipe_keep_their_meaning(toy, tmp_path):
    (tmp_path / "mine.yaml").write_text("optimization: {lr: 1e-3}\n")
    for flags in (FAIRSEQ, "--config mine.yaml"):
        config = printed(toy, "-s de -t en", flags)
        limits = config["optimization"]
        assert (limits["lr_scheduler"], limits["max_epoch"], limits["clip_norm"]) == ("fixed", 0, 0)
        assert not (config["validation"]["eval_bleu"] or config["model"]["share_all_embeddings"])
    (tmp_path / "data.yaml").write_text(f"data: {{path: {toy}, source_lang: de, target_lang: en}}")
    assert printed("--config data.yaml")["optimization"]["max_epoch"]


@pytest.mark.parametrize(
    ("flags", "replicas"),
    [
        (FAIRSEQ, 8),
        (f"{FAIRSEQ} --distributed-world-size 2", 2),
        (f"{FAIRSEQ} --pipeline-model-parallel --pipeline-balance 8,8 --pipeline-devices 0,1", 4),
        (f"{FAIRSEQ} --pipeline-devices 0,1", 1),
        (f"{FAIRSEQ} --cpu", 1),
        ("", 1),
    ],
)
def test_a_command_of_fairseqs_has_its_batch_on_eight_gpus(flags, replicas, toy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert printed(toy, "-s de -t en", flags)["pipeline"]["data_parallel"] == replicas


@pytest.mark.parametrize("data", ["copus", "data.path=copus"])
def test_a_typed_folder_never_gets_a_configs_corpus(data, tmp_path):
    for config in ("demo", "multi30k_quick", "iwslt_rdrop"):
        log = in_process("train", data, "--config", config, status=2).stderr
        assert "copus is not a folder" in log and not list(tmp_path.iterdir())
    assert printed(data, "--config demo --corpus synthetic")["data"]["corpus"] == "synthetic"


def test_the_quick_config_follows_the_corpus(tmp_path):
    def updates(pairs):
        for language in ("de", "en"):
            (tmp_path / f"train.{language}").write_text("a b\n" * pairs)
        request = ConfigRequest.read("multi30k_quick", {"data.path": str(tmp_path)})
        return run_settings(request).config.optimization.max_update

    assert [updates(pairs) for pairs in (7250, 29_000, 58_000)] == [360, 720, 1440]


def test_the_average_of_use_ema_warms_up_and_that_of_store_ema_does_not(train, tmp_path):
    key = "source_embedding.weight"
    train("--max-update", 1, "--lr", 0, name="start")
    start = tensors(tmp_path / "start")[f"model/{key}"]
    for flag, decay in [("--use-ema", 2 / 11), ("--store-ema", 0.9999)]:
        train("--max-update", 1, flag, name=flag)
        stored = tensors(tmp_path / flag)
        expected = decay * start + (1 - decay) * stored[f"model/{key}"]
        torch.testing.assert_close(stored[f"ema/{key}"], expected)


def test_a_config_from_before_the_warm_up_keeps_its_decay(tmp_path):
    config = printed(FAIRSEQ, "--use-ema")
    assert config["optimization"].pop("ema_warmup")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert not printed("--config config.yaml")["optimization"]["ema_warmup"]


def test_the_vocabulary_has_room_for_a_large_alphabet(tmp_path):
    lines = ["".join(chr(0x4E00 + 26 * row + n) for n in range(26)) for row in range(200)]
    for split in ("train", "valid"):
        (tmp_path / f"{split}.zh").write_text("\n".join(lines), encoding="utf-8")
        (tmp_path / f"{split}.en").write_text("a b\n" * 200)
    flags = ["--max-update", 1, "--encoder-embed-dim", 8, "--disable-validation"]
    assert "0.00% unknown" in in_process("train", ".", "-s", "zh", "-t", "en", *flags).stderr


def test_a_run_outlasts_a_warm_up_that_is_given():
    assert chosen(optimization__warmup_updates=4000).optimization.max_epoch > 4000 / 284


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_printed_config_for_fine_tuning_can_be_run(is_pretrained, toy, toy_run, tmp_path):
    base, languages = toy_run, []
    if is_pretrained:
        pytest.importorskip("transformers")
        from tests.pretrained.made_up import save_model

        base, languages = save_model("marian", tmp_path / "hub"), ["-s", "de", "-t", "en"]
    flags = ["--finetune-from-model", base, *languages, "--max-update", 1, "--disable-validation"]
    (tmp_path / "mine.yaml").write_text(in_process("train", toy, *flags, "--print-config").stdout)
    in_process("train", "--config", "mine.yaml")
    flags = ["--finetune-from-model", "checkpoints", "--save-dir", "next", "--print-config"]
    assert "for 72 pairs" in in_process("train", toy, *flags).stderr


def test_a_model_of_fairseqs_gets_no_new_subwords(toy):
    flags = ["-s", "de", "-t", "en", "--finetune-from-model", FIXTURES / "post_norm.pt"]
    assert "DATA is raw text" in in_process("train", toy, *flags, status=2).stderr
