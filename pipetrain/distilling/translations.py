"""The file in which a run keeps a teacher's translations of one text.

Each line is a JSON list with the translations of one block of sources. The blocks depend on the
text alone, so a run that goes on after a kill decodes the batches of an unbroken run.
"""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipetrain.data.caching.entries import cache_entry, find_entry
from pipetrain.data.text import read_lines
from pipetrain.errors import RunError, UserError
from pipetrain.system.atomic_files import replace_unchecked

log = logging.getLogger(__name__)

BLOCK_LINES = 2000
_BLOCK_CHARACTERS = 2_000_000
_CACHED_NAME = "translations.jsonl"


def source_blocks(path: Path, first: int) -> Iterator[list[str]]:
    """Yield a file's lines in blocks, from the block that starts at line `first`."""
    block, characters = [], 0
    for line in itertools.islice(read_lines(path), first, None):
        block.append(line)
        characters += len(line)
        if len(block) == BLOCK_LINES or characters >= _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block


class Translations:
    """The translations so far. `key` stands for the teacher, its search and the text."""

    def __init__(self, folder: Path, key: str) -> None:
        self.path, self._cache_key = folder / f"{key}.jsonl", ("translations", key)

    def __iter__(self) -> Iterator[str | None]:
        """Yield each source's translation, or None for one that was cut off."""
        for block, _ in self._whole_blocks():
            yield from block

    def resume(self, sources: int) -> int:
        """Return how many sources are translated, here or in the cache, and drop a torn block."""
        done = self._drop_torn_block()
        if done < sources and (entry := find_entry(self._cache_key)):
            self.path.parent.mkdir(exist_ok=True)
            with replace_unchecked(self.path) as copy:
                shutil.copyfile(entry / _CACHED_NAME, copy)
            done = self._drop_torn_block()
        return done

    def append(self, block: Sequence[str | None]) -> None:
        """Add the next block, and put it on the disk."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            file.write(f"{json.dumps(block, ensure_ascii=False)}\n".encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())

    def copy_to_cache(self) -> None:
        """Offer the complete translations to other students."""

        def write(staging: Path) -> None:
            shutil.copyfile(self.path, staging / _CACHED_NAME)

        try:
            cache_entry(self._cache_key, write)
        except (UserError, RunError) as error:
            log.warning(f"another student would have to translate again, since {error}")

    def _drop_torn_block(self) -> int:
        """Cut the file after its last whole block, and return the number of translations."""
        count = size = 0
        for block, block_bytes in self._whole_blocks():
            count, size = count + len(block), size + block_bytes
        with suppress(FileNotFoundError):
            os.truncate(self.path, size)
        return count

    def _whole_blocks(self) -> Iterator[tuple[list[str | None], int]]:
        """Yield each block with its size in bytes, up to the first that was not written whole."""
        with suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield json.loads(line), len(line)
