"""Token ids on disk, in fairseq's `mmap` layout.

PREFIX.bin holds every sentence's ids, end to end. PREFIX.idx holds a header, then each sentence's
length (int32), then each sentence's offset in bytes (int64).
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.corpora.token_file import TokenFile
from pipetrain.data.text import refuse_unreadable
from pipetrain.data.tokenizers.interface import SideVocabulary
from pipetrain.errors import UserError

_HEADER = struct.Struct("<9sQBQ")  # magic, version, code of the ids' type, sentences
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


class Sentences:
    """One language's side of a split. The files are checked once, here.

    `renumber` maps the stored ids to those of another dictionary.
    """

    def __init__(
        self, prefix: Path, side: SideVocabulary, renumber: np.ndarray | None = None
    ) -> None:
        self._prefix, self.side, self._renumber = prefix, side, renumber
        index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        dtype, self.sizes, offsets = _read_index(index)
        self._ends = np.cumsum(self.sizes, dtype=np.int64)
        starts = self._ends - self.sizes
        if (self.sizes < 1).any() or (offsets != starts * dtype.itemsize).any():
            raise _corrupt(index, "its lengths and offsets disagree")
        self._file, expected = TokenFile(data, dtype), int(self.sizes.sum()) * dtype.itemsize
        if (size := self._file.bytes) != expected:
            raise _corrupt(data, f"it has {size:,} bytes and its index expects {expected:,}")
        for block, first, last_ids in self._blocks_with(self._ends - 1):
            if not side.is_prompt and len(unended := np.flatnonzero(last_ids != side.after[-1])):
                raise _corrupt(data, f"sentence {first + unended[0] + 1} does not end with </s>")
            for token in (block.min(), block.max()):
                if not 0 <= int(token) < side.size:
                    raise UserError(
                        f"{data} holds token id {token}, but its dictionary has {side.size} "
                        "entries. Use the dictionary it was prepared with, or prepare the data "
                        "again."
                    )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        """Return a sentence's ids as int64, EOS included."""
        end = self._ends.item(index)
        return self._renumbered(self._file.read(end - self.sizes.item(index), end)).astype(np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process reads the files itself instead of receiving a copy.
        return Sentences, (self._prefix, self.side, self._renumber)

    def load_into_memory(self) -> None:
        """Copy the ids into memory, where a change to the file cannot reach them."""
        self._file.load_into_memory()

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all ids in order, a few million at a time."""
        return map(self._renumbered, self._file.blocks())

    def token_at(self, share: float) -> np.ndarray:
        """Return, for every sentence, the id that lies this share of the way through its text."""
        ending = len(self.side.after) if self.side.is_prompt else 0
        lengths = np.maximum(self.sizes - self.side.prompt_length, 1)
        return self.token_before_end(ending + ((1 - share) * (lengths - 1)).astype(int))

    def token_before_end(self, distances: np.ndarray) -> np.ndarray:
        """Return each sentence's id that lies so far before its last one, or else its first."""
        positions = np.maximum(self._ends - 1 - distances, self._ends - self.sizes)
        parts = [ids.astype(np.int64) for _, _, ids in self._blocks_with(positions)]
        return self._renumbered(np.concatenate([np.zeros(0, np.int64), *parts]))

    def _blocks_with(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
        """Yield each block, the index of the first of the sorted positions in it, and their ids."""
        start = 0
        for block in self._file.blocks():
            first, stop = positions.searchsorted([start, start + len(block)])
            yield block, int(first), block[positions[first:stop] - start]
            start += len(block)

    def _renumbered(self, stored: np.ndarray) -> np.ndarray:
        """Map stored ids to the other dictionary's, if there is one."""
        return stored if self._renumber is None else self._renumber[stored]


def write_sentences(
    prefix: Path, vocab_size: int, blocks: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    """Write PREFIX.bin and PREFIX.idx from blocks of (ids end to end, sentence lengths)."""
    code = 8 if vocab_size < 65500 else 9  # fairseq's threshold
    dtype, lengths = np.dtype(_TYPES[code]), [np.zeros(0, np.int64)]
    with Path(f"{prefix}.bin").open("wb") as file:
        for tokens, sizes in blocks:
            file.write(tokens.astype(dtype).tobytes())
            lengths.append(sizes)
    sizes = np.concatenate(lengths)
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(sizes)))
        file.write(sizes.astype("<i4").tobytes())
        file.write(((sizes.cumsum() - sizes) * dtype.itemsize).astype("<i8").tobytes())


def read_sizes(index: Path) -> np.ndarray:
    """Return each sentence's number of tokens, from a `.idx` file alone."""
    return _read_index(index)[1]


def _read_index(path: Path) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    """Return the ids' type, and each sentence's length and offset, from a `.idx` file."""
    with refuse_unreadable(path):
        raw = np.frombuffer(path.read_bytes(), np.uint8)
    header = raw[: _HEADER.size].tobytes()
    if header.startswith(b"TNTIDX"):
        raise UserError(
            f"{path} is in fairseq's old 'lazy' or 'cached' layout, expected 'mmap'. "
            "Prepare the text again, with pipetrain prepare or --dataset-impl mmap."
        )
    if len(header) < _HEADER.size:
        raise _corrupt(path, "it is shorter than a header")
    magic, version, code, count = _HEADER.unpack(header)
    if magic != _MAGIC or version != 1 or code not in _TYPES:
        raise _corrupt(path, "it does not start as an index of token ids does")
    middle, expected = _HEADER.size + 4 * count, _HEADER.size + 12 * count
    if len(raw) != expected:
        raise _corrupt(path, f"it has {len(raw):,} bytes and {count:,} sentences need {expected:,}")
    sizes = raw[_HEADER.size : middle].view("<i4").astype(np.int64)
    return np.dtype(_TYPES[code]), sizes, raw[middle:].view("<i8")


def _corrupt(path: Path, reason: str) -> UserError:
    return UserError(f"{path} is damaged: {reason}. Copy it again, or prepare the data again.")
