"""Raw text in a prepared folder: an edit is refused, and a copy of the folder is not."""

import os
import shutil
import time
from pathlib import Path

import pytest

from pipetrain.data.opening import open_corpus
from pipetrain.errors import UserError
from tests.command import in_process
from tests.data.corpora import PAIRS, de_en, write_corpus
from tests.data.tables import tsv

EDITS = {
    "a word": lambda lines: [*lines[:7], f"Ein {lines[7]}", *lines[8:]],
    "a mark": lambda lines: [*lines[:7], f"{lines[7]} !", *lines[8:]],
    "a line more": lambda lines: [*lines, "Noch ein Satz"],
    "a line fewer": lambda lines: lines[1:],
    "all": lambda lines: ["Ein anderer Satz"] * len(lines),
}


def prepare(text, destdir, *flags):
    prefixes = ["--trainpref", text / "train", "--validpref", text / "valid"]
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--destdir", destdir, *flags]
    in_process("prepare", *prefixes, *flags)
    return destdir


def pairs_in(folder):
    return len(open_corpus(de_en(folder), ["train", "valid"]).splits["train"])


def rewrite(path, edit, seconds_later=3600):
    path.write_text("".join(f"{line}\n" for line in edit(path.read_text().splitlines())))
    os.utime(path, (time.time() + seconds_later,) * 2)


@pytest.fixture(params=["pipetrain", "fairseq"])
def folder(request, tmp_path):
    folder = prepare(write_corpus(tmp_path / "data"), tmp_path / "data")
    if request.param == "fairseq":
        (folder / "pipetrain.json").unlink()
    return folder


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused(folder, edit):
    rewrite(folder / "train.de", EDITS[edit])
    with pytest.raises(UserError, match=r"train\.de changed after train was prepared"):
        pairs_in(folder)
    (folder / "train.de").rename(folder / "later.de")
    assert pairs_in(folder) == 50


def test_training_refuses_an_edit_made_at_once(folder, tmp_path):
    rewrite(folder / "valid.en", EDITS["a word"], seconds_later=0.1)
    flags = ["--cpu", "--max-update", 1, "--save-dir", tmp_path / "run"]
    assert "valid.en changed after" in in_process("train", folder, *flags, status=2).stderr


def test_a_copy_with_new_dates_and_line_ends_is_read(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    for name in ("train.de", "valid.en", "valid.de-en.en.txt"):
        rewrite(copy / name, lambda lines: [f"{line}\r" for line in lines])
    assert pairs_in(copy) == 50


def test_text_from_before_tokenising_and_cleaning_is_no_edit(tmp_path):
    def segmented(line):
        return line.lower().replace("e", "e@@ ").replace("@@  ", " ")

    pairs = [tuple(map(segmented, pair)) for pair in PAIRS[:50]]
    text = write_corpus(tmp_path / "text", train=pairs[:20] + pairs[25:], valid=pairs[:5])
    folder = write_corpus(prepare(text, tmp_path / "bin", "--thresholdsrc", 2), train=PAIRS[:50])
    rewrite(folder / "train.de", list)
    assert pairs_in(folder) == 45
    rewrite(folder / "train.de", EDITS["a line fewer"])
    with pytest.raises(UserError, match=r"train\.de changed"):
        pairs_in(folder)


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3"])
def test_folders_of_earlier_formats_agree_with_their_text(tmp_path, name):
    copy = shutil.copytree(Path(__file__).parent / name, tmp_path / name)
    for path in copy.glob("valid.*.txt"):
        rewrite(path, list)
    assert pairs_in(copy) == pairs_in(Path(__file__).parent / name)


def test_an_edited_table_is_refused_and_the_manifest_names_no_folder(tmp_path):
    for name in ("train", "valid"):
        (tmp_path / f"{name}.tsv").write_bytes(tsv(PAIRS[:20]))
    prepare(tmp_path, tmp_path, "--bpe", "sentencepiece")
    assert not any(bytes(tmp_path) in path.read_bytes() for path in tmp_path.iterdir())
    assert pairs_in(tmp_path) == 20
    (tmp_path / "train.tsv").write_bytes(tsv(PAIRS[:21]))
    with pytest.raises(UserError, match=r"train\.tsv changed"):
        pairs_in(tmp_path)
