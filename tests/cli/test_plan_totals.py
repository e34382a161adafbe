"""The time and the disk that `plan` gives for a whole run, beside real runs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from pipetrain.profiling import bench
from tests.command import in_process, metrics
from tests.pretrained.made_up import save_model
from tests.toy import TOY

# Wide enough that checkpoints outweigh the logs, and slow enough that each validation is the best.
MODEL = [*TOY, "model.encoder_ffn_embed_dim=4096", "optimization.lr=1e-4", "common.log_interval=4"]


@pytest.fixture(scope="module", autouse=True)
def _brief_profiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench, "_SECONDS", 0.0)
        yield


def plan(*flags):
    return json.loads(in_process("plan", *flags, "--json").stdout)


def words(*flags):
    return " ".join(in_process("plan", *flags).stdout.split())


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Return a function that plans a run, trains it, and checks the one against the other."""
    folder, sizes, rename = tmp_path / "run", [], Path.replace

    def measure_and_rename(path, target):
        sizes.append(folder_bytes(folder))  # The new file and the one that it replaces both exist.
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", measure_and_rename)

    def run(*flags):
        flags = [*flags, "--save-dir", folder]
        earlier = len(metrics(folder, "valid")) if folder.exists() else 0
        predicted = plan(*flags)
        sizes.clear()
        in_process("train", *flags)
        time, disk, final = predicted["time"], predicted["disk"], folder_bytes(folder)
        assert time["updates_done"] + time["updates"] == metrics(folder)[-1]["num_updates"]
        assert time["validations"] == len(metrics(folder, "valid")) - earlier
        assert disk["peak_bytes"] == pytest.approx(max(*sizes, final), rel=0.01)
        assert disk["final_bytes"] == pytest.approx(final, rel=0.01)
        return predicted

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--max-epoch 3",
        "--max-epoch 4 --update-freq 4,2 --keep-last-epochs 2 --keep-best-checkpoints 2",
        "--max-update 14 --save-interval-updates 3 --keep-interval-updates 2 --store-ema",
        "--max-update 20 --optimizer muon --no-epoch-checkpoints --validate-first",
        pytest.param(
            "--max-update 11 --optimizer adafactor --no-last-checkpoints --disable-validation",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "--max-epoch 3 --no-save-optimizer-state --save-interval 2 --validate-after-updates 10",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "--max-epoch 2 --both-directions-epochs 1 --validate-interval-updates 7",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_updates_validations_and_disk_are_those_of_the_real_run(toy, compare, flags):
    compare(toy, *MODEL, *flags.split())


def test_a_resumed_run_has_only_the_rest_to_do(toy, compare, tmp_path):
    compare(toy, *MODEL, "--max-update", 12, "--keep-last-epochs", 2)
    resumed = compare(toy, *MODEL, "--max-update", 36)
    assert (resumed["time"]["updates_done"], resumed["time"]["updates"]) == (12, 24)
    assert resumed["disk"]["held_bytes"] == pytest.approx(
        3 * resumed["disk"]["checkpoint_bytes"], 0.01
    )
    assert "None. The run has reached --max-update 36" in words("--save-dir", tmp_path / "run")

    other = in_process("plan", toy, *TOY, "--save-dir", tmp_path / "run")
    assert "this plan is for a new run, since train would refuse" in other.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--max-epoch 2", "--max-epoch 2 --quantize nf4 --no-epoch-checkpoints"]
)
def test_frozen_weights_are_stored_once_until_the_end(toy, compare, tmp_path, flags):
    base = save_model("bart", tmp_path / "base", changes={"encoder_ffn_dim": 4096})
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base, dtype=torch.bfloat16)
    model.save_pretrained(base)
    tuning = "--finetune-from-model", base, "--lora-rank", 2, "--cpu", "-s", "de", "-t", "en"
    brief = "--batch-size", 40, "--lr", 1e-4, "validation.eval_bleu=false"
    disk = compare(toy, *tuning, *brief, *flags.split())["disk"]
    assert disk["frozen_bytes"] > 0
    shutil.rmtree(base)  # A resumed run needs no base, and writes the frozen file again.
    assert compare("--max-epoch", 3)["disk"]["frozen_bytes"] == disk["frozen_bytes"]


def test_without_a_limit_the_figures_are_for_each_epoch(toy):
    endless, limited = plan(toy, *MODEL), plan(toy, *MODEL, "--max-epoch", 20)
    assert (endless["time"]["per"], endless["time"]["updates"]) == ("epoch", 9)
    after_20 = endless["disk"]["peak_bytes"] + 20 * endless["disk"]["bytes_per_epoch"]
    assert after_20 == pytest.approx(limited["disk"]["peak_bytes"], rel=0.01)
    text = words(toy, *MODEL)
    assert "for each epoch of 9 updates. The run goes on until you stop it." in text
    assert "more with each epoch" in text and "--keep-last-epochs N" in text


def test_the_time_follows_from_the_speed_and_the_first_limit(toy):
    report = plan(toy, *TOY, "--max-epoch", 10, "--max-update", 1000)
    time = report["time"]
    tokens = len((toy / "train.en").read_text().split()) + 72  # Each sentence also has its end.
    assert (time["limit"], time["updates"]) == ("--max-epoch 10", 90)
    assert time["train_seconds"] == pytest.approx(10 * tokens / report["predicted_wps"], rel=0.15)
    assert time["seconds"] == pytest.approx(time["train_seconds"] + time["validation_seconds"])

    timed = plan(toy, *TOY, "--max-update", 10**9, "--stop-time-hours", 0.005)["time"]
    update = timed["train_seconds"] / timed["updates"]
    assert timed["limit"] == "--stop-time-hours 0.005"
    assert 18 <= timed["train_seconds"] < 18 + 1.01 * update


def test_the_text_says_what_may_end_the_run_and_what_is_left_out(toy):
    text = words(toy, *TOY, "--max-epoch", 5, "--patience", 2, "--eval-bleu")
    assert "Time At most" in text and "since --patience 2 may end the run sooner" in text
    assert "5 validations of roughly" in text and "with decoding" in text
    assert "Python, torch and the data take another" in text and "the allocator" in text


def test_without_data_the_disk_is_known_unless_checkpoints_pile_up():
    bounded, growing = plan(*TOY, "--no-epoch-checkpoints"), plan(*TOY)
    assert bounded["time"] is None and growing["disk"]["peak_bytes"] is None
    disk = bounded["disk"]
    assert disk["peak_bytes"] == pytest.approx(3 * disk["checkpoint_bytes"], rel=0.01)


def test_it_warns_if_the_disk_has_too_little_room(toy, tmp_path, monkeypatch):
    flags = toy, *TOY, "--max-epoch", 3, "--save-dir", tmp_path / "not" / "yet"
    peak = plan(*flags)["disk"]["peak_bytes"]
    for free, warns in [(peak, False), (peak - 1, True)]:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        log = in_process("plan", *flags).stderr
        assert ("but its disk has only" in log) == ("--keep-last-epochs 1" in log) == warns
    assert not list(tmp_path.iterdir())
