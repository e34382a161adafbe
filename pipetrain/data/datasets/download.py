"""Gets a named corpus's files from the network, a folder or an archive."""

import http.client
import logging
import lzma
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from tqdm import tqdm

from pipetrain.data.text import refuse_unreadable, write_lines
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 200_000_000  # About ten times the largest file of any known corpus.
_TIMEOUT_SECONDS = 30
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


def download(url: str, path: Path, remedy: str) -> None:
    """Download a file. `remedy` ends each error, and says how to do without the download."""
    log.info(f"downloading {url}")
    with path.open("wb") as file:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                size = response.length
                with tqdm(
                    desc=path.name, total=size, unit="B", unit_scale=True, leave=False, disable=None
                ) as bar:
                    while file.tell() <= MAX_FILE_BYTES and (block := response.read(1 << 16)):
                        bar.update(file.write(block))
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise UserError(f"cannot download {url}: {reason}.\n  {remedy}") from None
        if file.tell() > MAX_FILE_BYTES:
            raise UserError(f"{url} is over the limit of {MAX_FILE_BYTES:,} bytes.\n  {remedy}")
        if size is not None and file.tell() != size:
            raise UserError(
                f"the download of {url} stopped after {file.tell():,} of {size:,} bytes. "
                f"Try again.\n  {remedy}"
            )


def extract_files(copy: Path, names: Collection[str], folder: Path, remedy: str) -> None:
    """Copy the files with these names, from any depth of a folder or an archive, into `folder`.

    An archive's own paths are only compared, never written to, and its links are ignored.
    """
    with refuse_unreadable(copy):
        copy.stat()
    try:
        for name, size, source in _find_members(copy, names, skip=folder):
            if size > MAX_FILE_BYTES:
                raise UserError(
                    f"{name} in {copy} is over the limit of {MAX_FILE_BYTES:,} bytes.\n  {remedy}"
                )
            if (folder / name).exists():
                raise UserError(f"{copy} holds more than one {name}.\n  {remedy}")
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(source, file)
    except (*_ARCHIVE_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the archive's.
            raise
        raise UserError(
            f"{copy.name} is damaged, cut short or not an archive.\n  {remedy}"
        ) from None
    except RuntimeError:  # From zipfile.
        raise UserError(
            f"{copy} has a password, or a compression that Python cannot read. Unpack it with "
            "another tool, and give that folder to --from."
        ) from None
    if missing := [name for name in names if not (folder / name).exists()]:
        raise UserError(f"{copy} lacks {', '.join(missing)}.\n  {remedy}")


def write_splits(folder: Path, splits: dict[str, list[tuple[str, str]]]) -> dict[str, Path]:
    """Write German-English pairs as SPLIT.de and SPLIT.en, and return each split's prefix."""
    for name, pairs in splits.items():
        for side, lang in enumerate(("de", "en")):
            write_lines(folder / f"{name}.{lang}", (pair[side] for pair in pairs))
    return {name: folder / name for name in splits}


def _find_members(
    copy: Path, names: Collection[str], skip: Path
) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield the name, size and stream of each wanted file in a folder, a zip or a tar archive."""
    if copy.is_dir():
        for path in sorted(copy.rglob("*")):
            if path.name in names and path.is_file() and not path.parent.samefile(skip):
                with path.open("rb") as file:
                    yield path.name, path.stat().st_size, file
    elif copy.suffix == ".zip":
        with zipfile.ZipFile(copy) as zipped:
            for info in zipped.infolist():
                if (name := PurePosixPath(info.filename).name) in names:
                    yield name, info.file_size, zipped.open(info)
    else:
        with tarfile.open(copy) as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (content := tar.extractfile(member)):
                    yield name, member.size, content
            # gzip checks its CRC only at the very end, which lies past the last member.
            while tar.fileobj and tar.fileobj.read(1 << 20):
                pass
