"""The rules on what may be replaced."""

import os
import signal
import subprocess
import sys

import pytest

from pipetrain.errors import UserError
from pipetrain.system.atomic_files import (
    FILE_LIST,
    add_files,
    replace_file,
    replace_folder,
    replace_unchecked,
)
from pipetrain.system.scratch import remove_stale_scratch


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def write(path, text="new", **rules):
    with replace_file(path, **rules) as partial:
        partial.write_text(text)


def fill(way, folder, content, **rules):
    with way(folder, **rules) as work:
        for name, text in content.items():
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(text)


def test_an_input_is_never_replaced_under_any_name(tmp_path):
    model = tmp_path / "hub" / "model"
    model.parent.mkdir()
    model.write_text("weights")
    (tmp_path / "soft").symlink_to(model)
    (tmp_path / "hard").hardlink_to(model)
    (tmp_path / "other").symlink_to(model.parent)
    for output in ["hub/model", "soft", "hard", "other/model"]:
        for given in ["hub/model", "soft", "hub", "other"]:
            with pytest.raises(UserError, match="is an input"):
                write(tmp_path / output, inputs=[tmp_path / given])
    for output in [tmp_path, tmp_path / "hub", tmp_path / "other"]:
        with pytest.raises(UserError, match="which this command reads"):
            fill(replace_folder, output, {"model": ""}, inputs=[tmp_path / "soft"])
    with pytest.raises(UserError, match="not what this command writes"):
        write(model, ours=lambda path: False)
    assert model.read_text() == "weights"


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to("file")
    write(link)
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    with replace_unchecked(link) as partial:
        partial.write_text("own")
    assert (file.read_text(), link.read_text()) == ("new", "own")


def test_descriptors_pipes_and_devices_are_written_to(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("before", file=log, flush=True)
        (tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        write(tmp_path / "link")
        print(" after", file=log)
    assert (tmp_path / "log").read_text() == "before\nnew after\n"
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write(tmp_path / "pipe")
    assert os.read(reader, 9) == b"new" and (tmp_path / "pipe").is_fifo()
    os.close(reader)


def test_a_folder_is_replaced_only_while_all_in_it_is_ours(tmp_path):
    folder = tmp_path / "a" / "b"
    fill(replace_folder, folder, {"one": "1", "two": "2"})
    fill(replace_folder, folder, {"one": "3", "sub/three": "3"})
    assert names(folder) == [FILE_LIST, "one", "sub", "sub/three"]
    for name, why in [(".notes", "is not pipetrain's"), ("one", "was changed")]:
        (folder / name).write_text("mine")
        with pytest.raises(UserError, match=f"{name}, which {why}"):
            fill(replace_folder, folder, {"one": "4"})
        assert (folder / name).read_text() == "mine"
        (folder / name).unlink()


def test_companions_and_added_files_replace_nothing(tmp_path):
    def export(words):
        with replace_file(tmp_path / "model") as partial:
            partial.write_text(words)
            partial.with_name("dict").write_text(words)

    export("a")
    export("a")
    with pytest.raises(UserError, match="dict exists"):
        export("b")
    with pytest.raises(UserError, match="dict exists"):
        fill(add_files, tmp_path, {"ids": "", "dict": "b"})
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"model": "a", "dict": "a"}


@pytest.mark.parametrize("way", [replace_file, replace_folder, add_files])
def test_nothing_is_left_after_an_error_or_a_signal(tmp_path, way):
    with pytest.raises(ZeroDivisionError), way(tmp_path / "out"):
        raise ZeroDivisionError
    assert not names(tmp_path)
    code = (
        f"import pathlib, signal, sys; from {way.__module__} import {way.__name__} as way\n"
        "with way(pathlib.Path(sys.argv[1])): signal.raise_signal(int(sys.argv[2]))"
    )
    for number in (signal.SIGTERM, signal.SIGKILL):
        assert not names(tmp_path)
        done = subprocess.run([sys.executable, "-c", code, tmp_path / "out", str(int(number))])
        assert done.returncode in (128 + number, -number)
    for folder in (tmp_path, tmp_path / "out"):
        remove_stale_scratch(folder)
    assert names(tmp_path) in ([], ["out"])


def test_a_sweep_leaves_what_is_being_written(tmp_path):
    with replace_file(tmp_path / "out") as partial:
        partial.write_text("half")
        remove_stale_scratch(tmp_path)
    assert (tmp_path / "out").read_text() == "half"
