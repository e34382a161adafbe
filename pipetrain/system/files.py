"""What may be replaced, and how. Every command writes through here.

    a file that the user named       replacing, or streaming to write as the work goes on
    a folder that the user named     replacing_folder
    new files among the user's       adding
    a file in a run's folder         replacing_own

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

from pipetrain.errors import NO_ROOM, UserError
from pipetrain.system.scratch import SCRATCH_PREFIX, scratch_in
from pipetrain.system.signals import uninterrupted

RECORD = ".pipetrain-files.json"
"""In a folder from `replacing_folder`: the checksum of each file that it wrote."""

_FICLONE = 0x40049409  # Linux's request for a reflink.

Inputs = Collection[Path]
Ours = Callable[[Path], bool] | None


@contextmanager
def replacing(path: Path, inputs: Inputs = (), ours: Ours = None) -> Iterator[Path]:
    """A path to write, which takes the place and the mode of `path` when the block ends.

    Files written beside it are its companions, and arrive beside `path` as by `adding`. A link is
    followed. A device, a pipe or /dev/fd/N is sent the finished file.
    """
    if _is_stream(path):
        with streaming(path, inputs) as stream, scratch_in(Path(tempfile.gettempdir())) as work:
            yield work / path.name
            if len(list(work.iterdir())) > 1:
                raise UserError(f"{path} cannot take several files. Name a file in a folder.")
            with (work / path.name).open("rb") as finished:
                shutil.copyfileobj(finished, stream)
        return
    _check_file(path, inputs, ours)
    with replacing_own(Path(os.path.realpath(path))) as partial:
        yield partial


@contextmanager
def streaming(path: Path, inputs: Inputs = (), ours: Ours = None) -> Iterator[BinaryIO]:
    """`replacing` as an open file, not to be closed. A device, a pipe or /dev/fd/N gets each
    write at once.
    """
    with _naming(path), ExitStack() as stack:
        if not _is_stream(path):
            _check_file(path, inputs, ours)
            with refusing(path):  # A file without a name is gone even after SIGKILL.
                folder = Path(os.path.realpath(path)).parent
                nameless = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            yield nameless
            nameless.seek(0)
            with replacing(path, inputs, ours) as partial, partial.open("wb") as file:
                shutil.copyfileobj(nameless, file)
            return
        _check_inputs(path, inputs)
        with refusing(path):
            # Opened anew, a file behind a descriptor would lose what the shell has put there.
            number = descriptor_of(path)
            stream = path.open("wb") if number is None else os.fdopen(os.dup(number), "wb")
        yield stack.enter_context(stream)


@contextmanager
def replacing_folder(folder: Path, inputs: Inputs = ()) -> Iterator[Path]:
    """An empty folder to fill, whose files take the place of those in `folder`.

    That must be missing, empty, or hold only what this function put there, unchanged.
    """
    with refusing(folder):
        _check_folder(folder, inputs)
    with making(folder), _work_for(folder, folder) as work:
        yield work
        record = {name: sha256(work / name) for name in _files_in(work)}
        (work / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
        for name in [*record, RECORD]:
            _finish(work / name, folder / name)
        old = _check_folder(folder, inputs)
        with uninterrupted():
            for name in old:
                (folder / name).unlink()
            for name in [RECORD, *record]:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (work / name).replace(folder / name)
    _flush(folder)


@contextmanager
def adding(folder: Path, last: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder whose files, but not its folders, move into `folder`; those in `last` last.

    Nothing is replaced: an equal file stays, and one that differs is refused before any moves.
    """
    with making(folder), _work_for(folder, folder) as work:
        yield work
        new = _new_files(list(work.iterdir()), folder)
        with uninterrupted():
            for file in sorted(new, key=lambda file: file.name in last):
                file.replace(folder / file.name)
    _flush(folder)


@contextmanager
def replacing_own(path: Path) -> Iterator[Path]:
    """`replacing` for a name that the caller knows to be its own. A link is itself replaced."""
    if path.is_dir() and not path.is_symlink():
        raise UserError(f"cannot write {path}: it is a folder. Move it away.")
    with _work_for(path, path.parent) as work:
        partial = work / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # A writer that uses a temporary file of its own leaves it private.
        _finish(partial, path)
        companions = _new_files([file for file in work.iterdir() if file != partial], path.parent)
        with uninterrupted():
            for file in [*companions, partial]:
                file.replace(path.parent / file.name)
    _flush(path.parent)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file and put both on the disk. Where it can be, the copy is a reflink.

    That takes no room, but unlike a hard link, writing into one name never changes the other.
    """
    try:
        with source.open("rb") as reader, target.open("wb") as writer:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
    except OSError:
        shutil.copyfile(source, target)
    _flush(source)
    _flush(target)


def descriptor_of(path: Path) -> int | None:
    """N for /dev/fd/N, and for whatever leads there, such as /dev/stdout."""
    for _ in range(40):  # Links may form a loop.
        place = f"{os.path.realpath(path.parent)}/{path.name}"
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", place):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    with refusing(path):
        special = path.exists() and not (path.is_file() or path.is_dir())
        return special or descriptor_of(path) is not None


def _check_file(path: Path, inputs: Inputs, ours: Ours) -> None:
    if path.is_dir():
        raise UserError(f"cannot write {path}: it is a folder. Name another file.")
    _check_inputs(path, inputs)
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"cannot write {path}: it is read-only. Name another file.")
    if ours and path.exists() and path.stat().st_size and not ours(path):
        raise UserError(
            f"{path} exists, and is not what this command writes. Name another file, or remove it."
        )


def _check_inputs(path: Path, inputs: Inputs) -> None:
    for given in inputs if path.is_file() else ():
        for file in given.rglob("*") if given.is_dir() else [given]:
            if file.exists() and file.samefile(path):
                alias = "" if file == path else f" as {file}"
                raise UserError(f"{path} is an input of this command{alias}. Name another output.")


def _check_folder(folder: Path, inputs: Inputs) -> list[str]:
    """The files that are to go."""
    for given in inputs:
        if Path(os.path.realpath(given)).is_relative_to(os.path.realpath(folder)):
            raise UserError(f"{folder} holds {given}, which this command reads. Name another.")
    record, names = {}, _files_in(folder)
    with suppress(OSError, ValueError, TypeError):
        record = dict(json.loads((folder / RECORD).read_bytes()))
    for name in names:
        file = folder / name
        _check_inputs(file, inputs)
        if name not in record or not file.is_file() or record[name] != sha256(file):
            why = "was changed since pipetrain wrote it" if name in record else "is not pipetrain's"
            raise UserError(f"{folder} holds {name}, which {why}. Name a new or empty folder.")
    return names


def _files_in(folder: Path) -> list[str]:
    found = [p for p in folder.glob("**/*") if p.is_symlink() or not p.is_dir()]
    names = sorted(str(path.relative_to(folder)) for path in found)
    return [name for name in names if name != RECORD and not name.startswith(SCRATCH_PREFIX)]


def _new_files(files: list[Path], folder: Path) -> list[Path]:
    new = []
    for file in filter(Path.is_file, files):
        there = folder / file.name
        if not os.path.lexists(there):
            _flush(file)
            new.append(file)
        elif not (there.is_file() and filecmp.cmp(file, there, shallow=False)):
            raise UserError(f"{there} exists and would be replaced. Choose another folder.")
    return new


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and take them back if an error leaves them empty."""
    missing = [path for path in [folder, *folder.parents] if not os.path.lexists(path)]
    try:
        with refusing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


@contextmanager
def _work_for(path: Path, folder: Path) -> Iterator[Path]:
    with _naming(path), ExitStack() as stack:
        with refusing(path):
            work = stack.enter_context(scratch_in(folder))
        yield work


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:  # The system names no file, or one that is gone by now.
            error.filename = str(path)
        raise


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """A place that cannot be written is a wrong input; a full disk is not."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise UserError(f"cannot write {path}: {error.strerror}. Name another place.") from None


def _finish(partial: Path, path: Path) -> None:
    _flush(partial)
    if path.is_file() and not path.is_symlink():
        shutil.copymode(path, partial)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
