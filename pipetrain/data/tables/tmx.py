"""The pairs in a translation memory. No entity is expanded, and no other file is opened."""

from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

from pipetrain.data.tables.inline import CODES, Code, joined
from pipetrain.data.tables.labels import by_language
from pipetrain.data.tables.remarks import log
from pipetrain.data.tables.request import Request, Row
from pipetrain.data.text import MAX_LINE_BYTES, opened
from pipetrain.errors import UserError

MAX_UNIT_BYTES = 10 * MAX_LINE_BYTES
MAX_DEPTH = 100

_BLOCK = 1 << 16
_MOST_LAYOUTS = 1000


def read_tmx(path: Path, request: Request) -> Iterator[Row]:
    if request.columns:  # They name the language tags.
        request = Request((request.column(0), request.column(1)), sides=request.sides)
    memory, size = _Memory(path, request), 0
    langs = [request.langs[side] for side in request.sides]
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
            f"{path} has no unit with {'both ' if request.is_pair else ''}{' and '.join(langs)}. "
            f"Its languages: {', '.join(memory.languages()[:20]) or 'none'}. "
            "Name two of those with -s and -t, or with --columns."
        )
    if memory.skipped and request.is_pair:
        log.warning(
            f"{path}: {memory.skipped:,} of {memory.skipped + memory.kept:,} units lack "
            f"{' or '.join(langs)} and are left out, the first on line {memory.first_skipped}"
        )


class _Memory:
    """Follows expat through <tu><tuv xml:lang="de"><seg>, and holds one unit at a time."""

    def __init__(self, path: Path, request: Request) -> None:
        self.kept = self.skipped = self.first_skipped = self.unit_end = 0
        self._path, self._request = path, request
        self._rows: list[Row] = []
        self._layouts: dict[tuple[str, ...], list[list[int]]] = {}
        self._tags: list[str] = []
        self._segments: list[str] = []
        self._parts: list[str | Code] = []
        self._tag, self._line, self._depth, self._codes = "", 0, 0, 0
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_root, self._end
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity

    def feed(self, block: bytes) -> None:
        """An empty block ends the file."""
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
            self._parts = []
            self._parser.CharacterDataHandler = self._parts.append
        elif name == "tuv":
            self._tag = attributes.get("xml:lang") or attributes.get("lang", "")  # TMX 1.1
        elif name == "tu":
            self._tags, self._segments, self._line = [], [], self._parser.CurrentLineNumber
        elif name in CODES:
            self._codes += 1
            if self._codes == 1:
                self._parts.append(code := Code(name, attributes.get("type", "")))
                self._parser.CharacterDataHandler = code.content.append

    def _end(self, name: str) -> None:
        self._depth -= 1
        if name == "seg":
            self._parser.CharacterDataHandler = None
            self._tags.append(self._tag)
            self._segments.append(joined(self._parts))
        elif name == "tu":
            self._end_unit()
        elif name in CODES:
            self._codes -= 1
            if not self._codes:
                self._parser.CharacterDataHandler = self._parts.append

    def _end_unit(self) -> None:
        self.unit_end = self._parser.CurrentByteIndex
        if (tags := tuple(self._tags)) not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[tags] = self._find_sides(tags)
        sources, targets = (
            [self._segments[at] for at in places] if side in self._request.sides else [""]
            for side, places in enumerate(self._layouts[tags])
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
        """Find each side's variants. A unit may have several under one tag."""
        spellings = [tag.lower().replace("_", "-") for tag in tags]
        first_tags = dict(zip(reversed(spellings), reversed(tags), strict=True))
        different = list(dict.fromkeys(spellings))
        labels = [first_tags[spelling] for spelling in different]
        columns = by_language(labels, self._request.langs, f"{self._path}, line {self._line},")
        return [
            [
                at
                for at, tag in enumerate(spellings)
                if column is not None and tag == different[column]
            ]
            for column in columns
        ]
