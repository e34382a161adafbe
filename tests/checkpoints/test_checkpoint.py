"""The checkpoint format: what releases stored opens, and what is damaged is refused."""

import errno
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pipetrain.checkpoints import format as module
from pipetrain.checkpoints.format import read_checkpoint
from pipetrain.errors import UserError
from tests.command import in_process
from tests.tiny import whole as read_all
from tests.toy import history, tensors

FORMATS = sorted(Path(__file__).parent.glob("format_*"))
STORED = Path(__file__).parent / "format_3/checkpoint_last.safetensors"
CONTENT = STORED.read_bytes()
HEADER_END = 8 + int.from_bytes(CONTENT[:8], "little")


@pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
def test_a_run_of_every_format_resumes_and_translates(stored, toy, tmp_path):
    expected = json.loads((stored / "expected.json").read_text())
    run = shutil.copytree(stored, tmp_path / "run")
    actual = in_process("translate", "--path", run, "--input", toy / "test.de").stdout
    assert actual.splitlines() == expected["translations"]
    flags = ["--config", run / "config.yaml", "--save-dir", run, "--max-update", 62]
    in_process("train", toy, *flags, "--dropout", 0)  # Releases may draw other masks.
    losses = [row["loss"] for row in history(run, "train_inner")]
    assert losses == pytest.approx(expected["losses_without_dropout"], rel=1e-4)


def test_keys_name_blocks_and_a_tied_weight_is_stored_once():
    stored = load_file(STORED)
    kinds = {key.partition("/")[0] for key in stored}
    assert kinds == {"model", "ema", "exp_avg", "exp_avg_sq", "codec"}
    assert "model/decoder.0.attention.qkv.weight" in stored
    assert "model/source_embedding.weight" in stored and "model/output.weight" not in stored


def refused_or_unchanged(content, folder):
    path = folder / "damaged.safetensors"
    path.write_bytes(content)
    try:
        actual = read_checkpoint(path)
        weights = read_all(actual.tensors)
    except UserError as error:
        assert "damaged.safetensors" in str(error)
        return
    whole = read_checkpoint(STORED)
    assert (asdict(actual.config), actual.progress) == (asdict(whole.config), whole.progress)
    torch.testing.assert_close(weights, read_all(whole.tensors), rtol=0, atol=0)


@settings(max_examples=300)
@given(at=st.integers(0, HEADER_END - 1), new=st.binary(max_size=3), cut=st.integers(0, 3))
def test_a_damaged_header_is_refused_or_means_the_same(tmp_path_factory, at, new, cut):
    refused_or_unchanged(CONTENT[:at] + new + CONTENT[at + cut :], tmp_path_factory.mktemp("bytes"))


@settings(max_examples=200)
@given(
    at=st.sampled_from([i for i in range(HEADER_END) if CONTENT[i : i + 1].isalnum()]),
    new=st.sampled_from(b"0123456789aFI"),
)
def test_a_header_that_still_parses_gives_no_wrong_result(tmp_path_factory, at, new):
    content = CONTENT[:at] + bytes([new]) + CONTENT[at + 1 :]
    refused_or_unchanged(content, tmp_path_factory.mktemp("letters"))


@settings(max_examples=60)
@given(at=st.integers(HEADER_END, len(CONTENT) - 1), bit=st.integers(0, 7))
def test_one_wrong_bit_in_any_tensor_is_found(tmp_path_factory, at, bit):
    path = tmp_path_factory.mktemp("bits") / "damaged.safetensors"
    path.write_bytes(CONTENT[:at] + bytes([CONTENT[at] ^ 1 << bit]) + CONTENT[at + 1 :])
    with pytest.raises(UserError, match=r"damaged\.safetensors is .*(checksum|digest)"):
        read_all(read_checkpoint(path).tensors)


@settings(max_examples=100)
@given(name=st.sampled_from(["checkpoint_*", "frozen_*"]), data=st.data())
def test_one_wrong_bit_beside_frozen_weights_gives_no_wrong_result(tmp_path_factory, name, data):
    stored = STORED.parent.with_name("format_3_frozen")
    run = shutil.copytree(stored, tmp_path_factory.mktemp("frozen") / "run")
    (path,) = run.glob(name)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        actual = read_all(read_checkpoint(run / STORED.name).tensors)
    except UserError as error:
        assert path.name in str(error)
        return
    expected = read_all(read_checkpoint(stored / STORED.name).tensors)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_no_command_uses_a_damaged_weight(toy, tmp_path):
    offsets = json.loads(CONTENT[8:HEADER_END])["model/decoder.0.attention.out.bias"][
        "data_offsets"
    ]
    at, path, mean = HEADER_END + offsets[0], tmp_path / "bad.safetensors", tmp_path / "mean"
    path.write_bytes(CONTENT[:at] + b"oops" + CONTENT[at + 4 :])
    config = ["--config", STORED.parent / "config.yaml", "--save-dir", tmp_path / "run"]
    text = ["--input", toy / "test.de", "--use-ema=false"]
    logs = [
        in_process("translate", "--path", path, *text, status=2).stderr,
        in_process("average", path, STORED, "--output", mean, status=2).stderr,
        in_process("train", toy, *config, "--restore-file", path, status=2).stderr,
    ]
    assert all("attention.out.bias does not match its checksum" in log for log in logs)
    assert not mean.exists()


@pytest.mark.parametrize("length", [0, 5, 100, HEADER_END, len(CONTENT) - 1])
def test_a_truncated_checkpoint_is_refused_by_name(length, train, tmp_path):
    (tmp_path / "run").mkdir()
    last = tmp_path / "run/checkpoint_last.safetensors"
    last.write_bytes(CONTENT[:length])
    assert f"{last} is truncated" in train(status=2)
    assert f"{last} is truncated" in in_process("translate", "--path", last, status=2).stderr
    assert last.read_bytes() == CONTENT[:length]


def test_a_newer_format_and_a_huge_header_are_refused(tmp_path):
    path = tmp_path / "new.safetensors"
    with safe_open(STORED, "pt") as file:
        save_file(load_file(STORED), path, file.metadata() | {"format_version": "4"})
    with pytest.raises(UserError, match=r"new.safetensors has checkpoint format 4.*Upgrade"):
        read_checkpoint(path)
    path.write_bytes((1 << 26).to_bytes(8, "little") + b"{")
    with pytest.raises(UserError, match="limit of 32 MiB"):
        read_checkpoint(path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, monkeypatch):
    def fill_the_disk(path, tensors, metadata, lanes):
        path.write_bytes(CONTENT[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    train("--max-epoch", 2, name="unbroken")
    train("--max-epoch", 1)
    files = sorted((tmp_path / "run").iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(module, "write_tensors", fill_the_disk)
        log = train("--max-epoch", 2, status=1)
    assert "No space left" in log and "Make room" in log
    assert sorted((tmp_path / "run").iterdir()) == files
    train("--max-epoch", 2)
    actual, expected = tensors(tmp_path / "run"), tensors(tmp_path / "unbroken")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


def test_without_the_optimisers_state_it_starts_afresh(train, tmp_path):
    train("--max-update", 2, "--no-save-optimizer-state")
    assert all(key.startswith("model/") for key in tensors(tmp_path / "run"))
    assert "the optimiser starts afresh" in train("--max-update", 3)
    assert (
        read_checkpoint(tmp_path / "run/checkpoint_last.safetensors").progress.optimizer_steps == 1
    )
