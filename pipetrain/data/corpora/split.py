"""A corpus as the trainer sees it."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.text import changed_error, checksum, read_lines
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError


class MissingSplit(UserError):
    """A folder has no split of that name."""


@dataclass(frozen=True)
class Split:
    """A split's token ids, and its text files where known. Pair i is line i + 1, even if blank."""

    name: str
    source: Sentences
    target: Sentences
    target_text: Path | None = None
    target_checksum: str | None = None
    """The checksum that `target_text` had when the ids were made from it."""
    source_text: Path | None = None
    """The file of the source lines as they were given."""
    source_checksum: str | None = None
    rejected: Sentences | None = None
    """A worse translation of each source, if --preference reads them."""

    @property
    def sides(self) -> list[Sentences]:
        """The sources, the targets and, if there are any, the rejected translations."""
        return [self.source, self.target, *([] if self.rejected is None else [self.rejected])]

    def __len__(self) -> int:
        return len(self.source)

    def load_into_memory(self) -> None:
        """Read the ids and the sources now, so that a later change to a file does not matter."""
        for side in self.sides:
            side.load_into_memory()
        self.sources()

    def references(self) -> list[str] | None:
        """Return the target lines as they were given, where known. See `Tokenizer.postprocess`.

        The file is read once, so a run keeps the lines whatever becomes of it.
        """
        return self._references

    def sources(self) -> list[str] | None:
        """Return the source lines as they were given, where known. The file is read once."""
        return self._sources

    @cached_property
    def _references(self) -> list[str] | None:
        return self._read_checked(self.target_text, self.target_checksum)

    @cached_property
    def _sources(self) -> list[str] | None:
        return self._read_checked(self.source_text, self.source_checksum)

    def _read_checked(self, path: Path | None, digest: str | None) -> list[str] | None:
        """Read one side's text, and refuse it if it no longer matches the ids."""
        if path is None:
            return None
        lines = list(read_lines(path))
        if digest and checksum(path) != digest:
            raise changed_error(path)
        if len(lines) != len(self):
            raise UserError(
                f"{path} has {len(lines):,} lines, but {len(self):,} were prepared. "
                "Prepare the data again."
            )
        return lines


@dataclass(frozen=True)
class Corpus:
    """The opened splits of one folder, and the tokenizer whose ids they hold."""

    tokenizer: Tokenizer
    splits: dict[str, Split]


def is_shard(name: str, split: str) -> bool:
    """Tell whether `name` is a shard of `split`, as train, train1 and train2 are of train."""
    return re.fullmatch(rf"{re.escape(split)}([1-9]\d*)?", name) is not None


def check_aligned(source: Path, source_lines: int, target: Path, target_lines: int) -> None:
    """Refuse two files whose numbers of lines differ."""
    if source_lines != target_lines:
        raise UserError(
            f"{source} has {source_lines:,} lines, but {target} has {target_lines:,}. "
            "Expected one translation for each line: align the files."
        )
