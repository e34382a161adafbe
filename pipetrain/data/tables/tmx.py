"""The pairs in a translation memory. No entity is expanded, and no other file is opened."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

from pipetrain.data.tables.columns import Row, find_columns
from pipetrain.data.text import MAX_LINE_BYTES, opened
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

MAX_UNIT_BYTES = 10 * MAX_LINE_BYTES
MAX_DEPTH = 100

_BLOCK = 1 << 16
_MOST_LAYOUTS = 1000
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # They hold the original document's markup.
_SPACES = re.compile("  +")


def read_tmx(path: Path, langs: Direction) -> Iterator[Row]:
    memory, size = _Memory(path, langs), 0
    with opened(path) as file:
        while block := file.read(_BLOCK):
            memory.feed(block)
            if (size := size + len(block)) - memory.unit_end > MAX_UNIT_BYTES:
                memory.refuse(f"ends no <tu> within the limit of {MAX_UNIT_BYTES:,} bytes")
            yield from memory.take()
    memory.feed(b"")
    yield from memory.take()
    if memory.skipped and not memory.kept:
        raise UserError(
            f"{path} has no unit with both {langs[0]} and {langs[1]}. Its languages: "
            f"{', '.join(memory.languages()[:20]) or 'none'}. Name two of those with -s and -t."
        )
    if memory.skipped:
        log.warning(
            f"{path}: {memory.skipped:,} of {memory.skipped + memory.kept:,} units lack "
            f"{langs[0]} or {langs[1]} and are left out, the first on line {memory.first_skipped}"
        )


class _Memory:
    """Follows expat through <tu><tuv xml:lang="de"><seg>, and holds one unit at a time."""

    def __init__(self, path: Path, langs: Direction) -> None:
        self.kept = self.skipped = self.first_skipped = self.unit_end = 0
        self._path, self._langs = path, langs
        self._rows: list[Row] = []
        self._layouts: dict[tuple[str, ...], list[int | None]] = {}
        self._tags: list[str] = []
        self._segments: list[str] = []
        self._parts: list[str] = []
        self._tag, self._line, self._depth, self._codes, self._had_code = "", 0, 0, 0, False
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_root, self._end
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity

    def feed(self, block: bytes) -> None:
        """An empty block ends the file."""
        try:
            self._parser.Parse(block, not block)
        except expat.ExpatError as error:
            self.refuse(f"is not well-formed XML ({expat.ErrorString(error.code)})")
        except UserError:
            raise
        except (LookupError, ValueError) as error:
            self.refuse(f"has an encoding that cannot be read ({error})", "Save it as UTF-8.")

    def take(self) -> list[Row]:
        rows, self._rows = self._rows, []
        return rows

    def languages(self) -> list[str]:
        return sorted({tag for tags in self._layouts for tag in tags if tag})

    def refuse(self, fault: str, remedy: str = "Correct it, or export it again.") -> NoReturn:
        line = self._parser.CurrentLineNumber
        raise UserError(f"{self._path}, line {line}, {fault}. {remedy}") from None

    def _entity(self, name: str, *_: object) -> None:
        self.refuse(f"has the entity &{name};, and none is expanded", "Write its text instead.")

    def _start_root(self, name: str, attributes: dict[str, str]) -> None:
        if name != "tmx":
            self.refuse(f"starts with <{name}>, not with <tmx>", "Export it as TMX.")
        self._parser.StartElementHandler = self._start
        self._start(name, attributes)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self.refuse(f"nests elements over the limit of {MAX_DEPTH}")
        if name == "seg":
            self._parts, self._had_code = [], False
            self._parser.CharacterDataHandler = self._parts.append
        elif name == "tuv":
            self._tag = attributes.get("xml:lang") or attributes.get("lang", "")  # TMX 1.1
        elif name == "tu":
            self._tags, self._segments, self._line = [], [], self._parser.CurrentLineNumber
        elif name in _CODES:
            self._codes, self._had_code = self._codes + 1, True
            self._parser.CharacterDataHandler = None

    def _end(self, name: str) -> None:
        self._depth -= 1
        if name == "seg":
            self._parser.CharacterDataHandler = None
            text = "".join(self._parts)
            self._tags.append(self._tag)
            self._segments.append(_SPACES.sub(" ", text) if self._had_code else text)
        elif name == "tu":
            self._end_unit()
        elif name in _CODES:
            self._codes -= 1
            if not self._codes:
                self._parser.CharacterDataHandler = self._parts.append

    def _end_unit(self) -> None:
        self.unit_end = self._parser.CurrentByteIndex
        if (tags := tuple(self._tags)) not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            where = f"{self._path}, line {self._line},"
            self._layouts[tags] = find_columns(tags, self._langs, where)
        source, target = self._layouts[tags]
        if source is None or target is None:
            self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or self._line
        else:
            self.kept += 1
            self._rows.append((self._line, self._segments[source], self._segments[target]))
