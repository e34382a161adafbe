"""Reads the pairs in a TMX file. No entity is expanded, and no other file is opened."""

from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

from pipetrain.data.tables.labels import match_language
from pipetrain.data.tables.log import log
from pipetrain.data.tables.request import NumberedPair, TableRequest
from pipetrain.data.tables.tmx_inline import INLINE_ELEMENTS, InlineCode, join_segment
from pipetrain.data.text import MAX_LINE_BYTES, open_bytes
from pipetrain.errors import UserError

MAX_UNIT_BYTES = 10 * MAX_LINE_BYTES
MAX_DEPTH = 100

_BLOCK_BYTES = 1 << 16
_MAX_LAYOUTS = 1000


def read_tmx(path: Path, request: TableRequest) -> Iterator[NumberedPair]:
    """Yield the pairs of a TMX file, and warn of units that lack one of the languages."""
    if request.columns:  # In TMX, --columns names the language tags.
        request = TableRequest((request.column(0), request.column(1)), sides=request.sides)
    parser, size = _TmxParser(path, request), 0
    langs = [request.langs[side] for side in request.sides]
    with open_bytes(path) as file:
        while block := file.read(_BLOCK_BYTES):
            parser.feed(block)
            if (size := size + len(block)) - parser.unit_end > MAX_UNIT_BYTES:
                parser.refuse(f"ends no <tu> within the limit of {MAX_UNIT_BYTES:,} bytes")
            yield from parser.take_pairs()
    parser.feed(b"")
    yield from parser.take_pairs()
    if parser.skipped and not parser.kept:
        raise UserError(
            f"{path} has no unit with {'both ' if request.is_pair else ''}{' and '.join(langs)}. "
            f"Its languages: {', '.join(parser.languages()[:20]) or 'none'}. "
            "Name two of those with -s and -t, or with --columns."
        )
    if parser.skipped and request.is_pair:
        log.warning(
            f"{path}: {parser.skipped:,} of {parser.skipped + parser.kept:,} units lack "
            f"{' or '.join(langs)} and are left out, the first on line {parser.first_skipped}"
        )


class _TmxParser:
    """A parser that follows <tu><tuv xml:lang="de"><seg>, and holds one unit at a time."""

    def __init__(self, path: Path, request: TableRequest) -> None:
        self.kept = self.skipped = self.first_skipped = self.unit_end = 0
        self._path, self._request = path, request
        self._rows: list[NumberedPair] = []
        self._layouts: dict[tuple[str, ...], list[list[int]]] = {}
        self._tags: list[str] = []
        self._segments: list[str] = []
        self._parts: list[str | InlineCode] = []
        self._tag, self._line, self._depth, self._code_depth = "", 0, 0, 0
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_root, self._end_element
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity

    def feed(self, block: bytes) -> None:
        """Parse the file's next bytes. An empty block ends the file."""
        try:
            self._parser.Parse(block, not block)
        except expat.ExpatError as error:
            self.refuse(
                f"is not well-formed XML in column {error.offset + 1}: "
                f"{expat.ErrorString(error.code)}",
                "Correct it, or export it again. XML forbids control characters, which an editor "
                "may not show.",
            )
        except UserError:
            raise
        except (LookupError, ValueError) as error:
            self.refuse(f"has an encoding that cannot be read ({error})", "Save it as UTF-8.")

    def take_pairs(self) -> list[NumberedPair]:
        """Return the pairs that were parsed since the last call."""
        rows, self._rows = self._rows, []
        return rows

    def languages(self) -> list[str]:
        """List the language tags that were seen."""
        return sorted({tag for tags in self._layouts for tag in tags if tag})

    def refuse(self, fault: str, remedy: str = "Correct it, or export it again.") -> NoReturn:
        """Raise an error that names the file and the parser's current line."""
        line = self._parser.CurrentLineNumber
        raise UserError(f"{self._path}, line {line}, {fault}. {remedy}") from None

    def _refuse_entity(self, name: str, *_: object) -> None:
        self.refuse(f"has the entity &{name};, and none is expanded", "Write its text instead.")

    def _start_root(self, name: str, attributes: dict[str, str]) -> None:
        if name != "tmx":
            self.refuse(f"starts with <{name}>, not with <tmx>", "Export it as TMX.")
        self._parser.StartElementHandler = self._start_element
        self._start_element(name, attributes)

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self.refuse(f"nests elements over the limit of {MAX_DEPTH}")
        if name == "seg":
            self._parts = []
            self._parser.CharacterDataHandler = self._parts.append
        elif name == "tuv":
            self._tag = attributes.get("xml:lang") or attributes.get("lang", "")  # TMX 1.1
        elif name == "tu":
            self._tags, self._segments, self._line = [], [], self._parser.CurrentLineNumber
        elif name in INLINE_ELEMENTS:
            self._code_depth += 1
            if self._code_depth == 1:
                self._parts.append(code := InlineCode(name, attributes.get("type", "")))
                self._parser.CharacterDataHandler = code.content.append

    def _end_element(self, name: str) -> None:
        self._depth -= 1
        if name == "seg":
            self._parser.CharacterDataHandler = None
            self._tags.append(self._tag)
            self._segments.append(join_segment(self._parts))
        elif name == "tu":
            self._end_unit()
        elif name in INLINE_ELEMENTS:
            self._code_depth -= 1
            if not self._code_depth:
                self._parser.CharacterDataHandler = self._parts.append

    def _end_unit(self) -> None:
        """Turn the segments of a finished <tu> into pairs, or count the unit as skipped."""
        self.unit_end = self._parser.CurrentByteIndex
        if (tags := tuple(self._tags)) not in self._layouts:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[tags] = self._find_sides(tags)
        sources, targets = (
            [self._segments[index] for index in indices] if side in self._request.sides else [""]
            for side, indices in enumerate(self._layouts[tags])
        )
        if not (sources and targets):
            self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or self._line
            if not self._request.is_pair:  # The result keeps a line for every unit.
                self._rows.append((self._line, "", ""))
            return
        self.kept += 1
        # Each further translation makes a pair with the first text of the other language.
        self._rows += [(self._line, sources[0], target) for target in targets]
        self._rows += [(self._line, source, targets[0]) for source in sources[1:]]

    def _find_sides(self, tags: tuple[str, ...]) -> list[list[int]]:
        """Return the indices of each side's variants. A unit may have several under one tag."""
        spellings = [tag.lower().replace("_", "-") for tag in tags]
        first_tags = dict(zip(reversed(spellings), reversed(tags), strict=True))
        different = list(dict.fromkeys(spellings))
        labels = [first_tags[spelling] for spelling in different]
        columns = match_language(labels, self._request.langs, f"{self._path}, line {self._line},")
        chosen = [None if column is None else different[column] for column in columns]
        return [[i for i, tag in enumerate(spellings) if tag == wanted] for wanted in chosen]
