"""Token ids, in fairseq's numbering and file format."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from pipetrain.data.text import read_lines
from pipetrain.errors import UserError

BOS, PAD, EOS, UNK = range(4)
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"
_FILLER = re.compile(r"madeupword\d{4}")
_TAG = re.compile(r"\u2581?<2\S+>")
SIZE_MULTIPLE = 8


class Dictionary:
    """The four special symbols, then the entries: pairs of a symbol and its count."""

    def __init__(self, entries: Iterable[tuple[str, int]]) -> None:
        self.entries = list(entries)
        self.symbols = [*SPECIALS, *(symbol for symbol, _ in self.entries)]
        # A repeated symbol has both ids, and text gets the later one.
        self.ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.symbols == other.symbols

    @cached_property
    def characters(self) -> frozenset[str]:
        """The characters that occur in any entry."""
        return frozenset("".join(symbol for symbol, _ in self.entries))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Dictionary":
        return cls.parse(read_lines(path), str(path))

    @classmethod
    def parse(cls, lines: Iterable[str], name: str) -> "Dictionary":
        """Read lines of `symbol count`. `name` is the file's, for error messages."""
        entries, seen = [], set(SPECIALS)
        for number, line in enumerate(lines, 1):
            if not (line := line.rstrip()):
                continue
            symbol, _, count = line.removesuffix(_OVERWRITE).rpartition(" ")
            try:
                entries.append((symbol, int(count)))
            except ValueError:
                symbol = ""
            if not symbol:
                raise UserError(
                    f"{name}, line {number}: found {line[:60]!r}, expected a symbol, a space and "
                    "a count. Correct the line, or copy the dictionary again."
                )
            if symbol in seen and not line.endswith(_OVERWRITE):
                raise UserError(
                    f"{name}, line {number}: {symbol!r} is in the dictionary already. Remove the "
                    f"line, or end it with '{_OVERWRITE}' to give the symbol this line's id."
                )
            seen.add(symbol)
        if not entries:
            raise UserError(f"{name} is empty. Expected a symbol and a count on each line.")
        return cls(entries)

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], threshold: int = 0, most: int = -1
    ) -> "Dictionary":
        """List the commonest symbols first. A positive `most` limits the size, with specials."""
        entries = [item for item in counts.items() if item[0] not in SPECIALS]
        entries.sort(key=lambda item: (-item[1], item[0]))
        if most > 0:
            del entries[max(most - len(SPECIALS), 0) :]
        return cls.padded([item for item in entries if item[1] >= threshold])

    @classmethod
    def padded(cls, entries: list[tuple[str, int]]) -> "Dictionary":
        """Make a dictionary, filled up with unused symbols to a multiple of `SIZE_MULTIPLE`."""
        taken = {symbol for symbol, _ in entries}
        names = (f"madeupword{index:04d}" for index in itertools.count())
        filler = ((name, 0) for name in names if name not in taken)
        missing = -(len(SPECIALS) + len(entries)) % SIZE_MULTIPLE
        return cls([*entries, *itertools.islice(filler, missing)])

    def extended(self, symbols: Iterable[str]) -> "Dictionary":
        """Return a dictionary with the missing symbols appended. Every id keeps its symbol."""
        new = [(symbol, 0) for symbol in dict.fromkeys(symbols) if symbol not in self.ids]
        return Dictionary.padded([*self.entries, *new]) if new else self

    def new_ids(self, earlier: "Dictionary") -> list[int]:
        """Return the ids of the symbols that `earlier` lacks, apart from filler."""
        return [
            index
            for index, symbol in enumerate(self.symbols)
            if symbol not in earlier.ids and not _FILLER.fullmatch(symbol)
        ]

    def has_ids_of(self, earlier: "Dictionary") -> bool:
        """Return whether each id of `earlier` means the same here, and only tags are new."""
        return (
            len(self) >= len(earlier)
            and all(
                old == new or _FILLER.fullmatch(old)
                for old, new in zip(earlier.symbols, self.symbols, strict=False)
            )
            and all(_TAG.fullmatch(self.symbols[index]) for index in self.new_ids(earlier))
        )

    def common_symbols(self) -> list[str]:
        """Return the commonest symbols that were learned from text, without filler and bytes."""
        symbols = (symbol for symbol, _ in self.entries[:5000])
        return [symbol for symbol in symbols if not symbol.startswith(("madeupword", "<0x"))]

    def subword_mark(self) -> str | None:
        """Return the value of --remove-bpe whose mark more than 1% of the symbols bear, if any."""
        symbols = [symbol for symbol, _ in self.entries]
        counts = {
            "@@ ": sum(symbol.endswith("@@") and symbol != "@@" for symbol in symbols),
            "sentencepiece": sum(symbol.startswith("\u2581") for symbol in symbols),
        }
        return next((mark for mark, count in counts.items() if count > len(symbols) // 100), None)

    def to_bytes(self) -> bytes:
        """Return the content of a dict.LANG.txt file."""
        lines, seen = [], set(SPECIALS)
        for symbol, count in self.entries:
            lines.append(f"{symbol} {count}{_OVERWRITE if symbol in seen else ''}\n")
            seen.add(symbol)
        return "".join(lines).encode()
