"""Writing files atomically, and the rules on what may be replaced. Every command writes here.

    a file that the user named       replace_file, or stream_to_file to write as the work goes on
    a folder that the user named     replace_folder
    new files among the user's       add_files
    a file in a run's folder         replace_unchecked

A name holds its old content or all of the new. After a refusal, an error or a signal nothing is
left. Enter the block before long work, so that a refusal comes at once.

`inputs` are the files that the command reads; a folder among them stands for all that is in it.
They are never replaced, under whatever name or link. `ours` says whether an existing file is of the
kind that the command writes; without it, any other file that the user names is replaced.
"""

import fcntl
import filecmp
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipetrain.errors import DISK_FULL_ERRNOS, UserError
from pipetrain.system.scratch import SCRATCH_PREFIX, scratch_folder
from pipetrain.system.signals import defer_signals

FILE_LIST = ".pipetrain-files.json"
"""The file in which `replace_folder` lists what it wrote, with checksums."""

_FICLONE = 0x40049409  # Linux's request for a reflink.

Inputs = Collection[Path]
IsReplaceable = Callable[[Path], bool] | None


@contextmanager
def replace_file(path: Path, inputs: Inputs = (), ours: IsReplaceable = None) -> Iterator[Path]:
    """Yield a path to write, which takes the place and the mode of `path` when the block ends.

    Files written beside it arrive beside `path`, as by `add_files`. A link is followed. A device, a
    pipe or /dev/fd/N is sent the finished file.
    """
    if _is_stream(path):
        with (
            stream_to_file(path, inputs) as stream,
            scratch_folder(Path(tempfile.gettempdir())) as work,
        ):
            yield work / path.name
            if len(list(work.iterdir())) > 1:
                raise UserError(f"{path} cannot take several files. Name a file in a folder.")
            with (work / path.name).open("rb") as finished:
                shutil.copyfileobj(finished, stream)
        return
    _check_replaceable_file(path, inputs, ours)
    with replace_unchecked(Path(os.path.realpath(path))) as partial:
        yield partial


@contextmanager
def stream_to_file(
    path: Path, inputs: Inputs = (), ours: IsReplaceable = None
) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` when the block ends. Do not close it.

    A device, a pipe or /dev/fd/N gets each write at once.
    """
    with _name_in_disk_full_error(path), ExitStack() as stack:
        if not _is_stream(path):
            _check_replaceable_file(path, inputs, ours)
            with refuse_unwritable(path):  # A file without a name is gone even after SIGKILL.
                folder = Path(os.path.realpath(path)).parent
                nameless = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            yield nameless
            nameless.seek(0)
            with replace_file(path, inputs, ours) as partial, partial.open("wb") as file:
                shutil.copyfileobj(nameless, file)
            return
        _check_not_an_input(path, inputs)
        with refuse_unwritable(path):
            # Opened anew, a file behind a descriptor would lose what the shell has put there.
            number = _descriptor_number(path)
            stream = path.open("wb") if number is None else os.fdopen(os.dup(number), "wb")
        yield stack.enter_context(stream)


@contextmanager
def replace_folder(folder: Path, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, whose files then take the place of those in `folder`.

    `folder` must be missing, empty, or hold only what this function put there, unchanged.
    """
    with refuse_unwritable(folder):
        check_replaceable_folder(folder, inputs)
    with make_folder(folder), _scratch_for(folder, folder) as work:
        yield work
        listed = {name: file_sha256(work / name) for name in _list_files(work)}
        (work / FILE_LIST).write_text(json.dumps(listed, indent=2), encoding="utf-8")
        for name in [*listed, FILE_LIST]:
            _sync_and_copy_mode(work / name, folder / name)
        old = check_replaceable_folder(folder, inputs)
        with defer_signals():
            for name in old:
                (folder / name).unlink()
            for name in [FILE_LIST, *listed]:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (work / name).replace(folder / name)
    sync_file(folder)


@contextmanager
def add_files(folder: Path, last: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose files then move into `folder`, those named in `last` last.

    Subfolders do not move. Nothing is replaced: an equal file stays, and one that differs is
    refused before any moves.
    """
    with make_folder(folder), _scratch_for(folder, folder) as work:
        yield work
        new = _new_files(list(work.iterdir()), folder)
        with defer_signals():
            for file in sorted(new, key=lambda file: file.name in last):
                file.replace(folder / file.name)
    sync_file(folder)


@contextmanager
def replace_unchecked(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path` whatever that held, even a link."""
    if path.is_dir() and not path.is_symlink():
        raise UserError(f"cannot write {path}: it is a folder. Move it away.")
    with _scratch_for(path, path.parent) as work:
        partial = work / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # A writer that uses a temporary file of its own leaves it private.
        _sync_and_copy_mode(partial, path)
        companions = _new_files([file for file in work.iterdir() if file != partial], path.parent)
        with defer_signals():
            for file in [*companions, partial]:
                file.replace(path.parent / file.name)
    sync_file(path.parent)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file and put both on the disk. Where it can be, the copy is a reflink."""
    if not reflink(source, target):
        shutil.copyfile(source, target)
    sync_file(source)
    sync_file(target)


def reflink(source: Path, target: Path) -> bool:
    """Make `target` a reflink of `source`, and return whether the file system could.

    A reflink takes no room, but unlike a hard link, writing into one name never changes the other.
    """
    with suppress(OSError), source.open("rb") as reader, target.open("wb") as writer:
        fcntl.ioctl(writer, _FICLONE, reader.fileno())
        return True
    return False


def _descriptor_number(path: Path) -> int | None:
    """Return N for /dev/fd/N and for whatever leads there, such as /dev/stdout; else None."""
    for _ in range(40):  # Links may form a loop.
        place = f"{os.path.realpath(path.parent)}/{path.name}"
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", place):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or an open descriptor."""
    with refuse_unwritable(path):
        special = path.exists() and not (path.is_file() or path.is_dir())
        return special or _descriptor_number(path) is not None


def _check_replaceable_file(path: Path, inputs: Inputs, ours: IsReplaceable) -> None:
    """Refuse a folder, an input, a read-only file, and a file that `ours` rejects."""
    if path.is_dir():
        raise UserError(f"cannot write {path}: it is a folder. Name another file.")
    _check_not_an_input(path, inputs)
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"cannot write {path}: it is read-only. Name another file.")
    if ours and path.exists() and path.stat().st_size and not ours(path):
        raise UserError(
            f"{path} exists, and is not what this command writes. Name another file, or remove it."
        )


def _check_not_an_input(path: Path, inputs: Inputs) -> None:
    """Refuse a file that is one of `inputs` or lies in one, under any name or link."""
    if not path.is_file():
        return
    for given in inputs:
        files = given.rglob("*") if given.is_dir() else [given]
        for file in files:
            if file.exists() and file.samefile(path):
                alias = "" if file == path else f" as {file}"
                raise UserError(f"{path} is an input of this command{alias}. Name another output.")


def check_replaceable_folder(folder: Path, inputs: Inputs) -> list[str]:
    """Return the folder's files, and refuse if any is an input, unlisted or changed."""
    for given in inputs:
        if Path(os.path.realpath(given)).is_relative_to(os.path.realpath(folder)):
            raise UserError(f"{folder} holds {given}, which this command reads. Name another.")
    listed, names = {}, _list_files(folder)
    with suppress(OSError, ValueError, TypeError):
        listed = dict(json.loads((folder / FILE_LIST).read_bytes()))
    for name in names:
        file = folder / name
        _check_not_an_input(file, inputs)
        if name not in listed or not file.is_file() or listed[name] != file_sha256(file):
            why = "was changed since pipetrain wrote it" if name in listed else "is not pipetrain's"
            raise UserError(f"{folder} holds {name}, which {why}. Name a new or empty folder.")
    return names


def _list_files(folder: Path) -> list[str]:
    """Return the relative names of all files under a folder, but for our own hidden ones."""
    paths = [path for path in folder.glob("**/*") if path.is_symlink() or not path.is_dir()]
    names = sorted(str(path.relative_to(folder)) for path in paths)
    return [name for name in names if name != FILE_LIST and not name.startswith(SCRATCH_PREFIX)]


def _new_files(files: list[Path], folder: Path) -> list[Path]:
    """Sync and return the files that `folder` lacks. Refuse if it has a different namesake."""
    new = []
    for file in filter(Path.is_file, files):
        there = folder / file.name
        if not os.path.lexists(there):
            sync_file(file)
            new.append(file)
        elif not (there.is_file() and filecmp.cmp(file, there, shallow=False)):
            raise UserError(f"{there} exists and would be replaced. Choose another folder.")
    return new


@contextmanager
def make_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and take them back if an error leaves them empty."""
    missing = [path for path in [folder, *folder.parents] if not os.path.lexists(path)]
    try:
        with refuse_unwritable(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


@contextmanager
def _scratch_for(path: Path, folder: Path) -> Iterator[Path]:
    """Yield a scratch folder inside `folder`, and name `path` in any error."""
    with _name_in_disk_full_error(path), ExitStack() as stack:
        with refuse_unwritable(path):
            work = stack.enter_context(scratch_folder(folder))
        yield work


@contextmanager
def _name_in_disk_full_error(path: Path) -> Iterator[None]:
    """Make a full disk's error name `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:  # The system names no file, or one that is gone by now.
            error.filename = str(path)
        raise


@contextmanager
def refuse_unwritable(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a UserError, unless the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            raise
        raise UserError(f"cannot write {path}: {error.strerror}. Name another place.") from None


def _sync_and_copy_mode(partial: Path, path: Path) -> None:
    """Put `partial` on the disk, and give it the mode of the file that it will replace."""
    sync_file(partial)
    if path.is_file() and not path.is_symlink():
        shutil.copymode(path, partial)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_file(path: Path) -> None:
    """Put a file or a folder on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
