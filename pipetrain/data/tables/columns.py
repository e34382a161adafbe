"""Choosing the source and the target among a table's named columns."""

import functools
from collections.abc import Callable, Sequence

from pipetrain.data.tables.contents import Content
from pipetrain.data.tables.labels import (
    by_language,
    by_mention,
    by_plain_role,
    by_role,
    is_named_after,
    language_named,
)
from pipetrain.data.tables.request import SOURCE, TARGET, Columns, Request, show_cells
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

Contents = Callable[[int], Content]
"""What each column holds. A call may read much of the file."""

_ROW_NUMBERS = ("id", "no", "nr")  # Also the codes of Indonesian, Norwegian and Ndebele.


def choose_columns(
    labels: Sequence[str], request: Request, contents: Contents, where: str, kind: str = "column"
) -> Columns:
    """Pick the columns by --columns, or else by their names among those that hold sentences."""
    if request.columns:
        if request.is_met(columns := given_columns(labels, request)):
            return columns
        missing = next(request.column(side) for side in request.sides if columns[side] is None)
        raise UserError(
            f"{where} has no {kind} {missing!r}, which --columns names. It has: "
            f"{show_cells(labels)}. {request.advice}"
        )

    def holds_sentences(at: int) -> bool:
        return contents(at) == Content.SENTENCES

    def is_acceptable(at: int) -> bool:
        if contents(at) in (Content.NUMBERS, Content.IDENTIFIERS):
            # With no other column, the task may well be to spell numbers.
            return len(labels) <= 2 and labels[at].strip(" .").lower() not in _ROW_NUMBERS
        return contents(at) in (Content.SENTENCES, Content.CATEGORIES, Content.NOTHING)

    candidates = [at for at, label in enumerate(labels) if _is_candidate(label, request.langs)]
    for accepts in (holds_sentences, is_acceptable):
        kept = [
            label if at in candidates and accepts(at) else "" for at, label in enumerate(labels)
        ]
        if request.is_met(columns := named_columns(kept, request, where)):
            return columns
    if not request.is_pair:
        texts = [at for at in range(len(labels)) if holds_sentences(at)]
        if len(texts) == 1 and not language_named(labels[texts[0]]):
            return request.only_wanted(texts * 2)
    raise _no_choice(labels, request, contents, where, kind)


def given_columns(labels: Sequence[str], request: Request) -> Columns:
    """Look up --columns. A name may differ in case, and a nested key may lack its parent."""

    def find(name: str) -> int | None:
        if name.isdecimal():
            return int(name) - 1 if len(name) < 9 and int(name) <= len(labels) else None
        plain = [label.strip().casefold() for label in labels]
        last_parts = [label.rpartition(".")[2] for label in plain]
        for names, wanted in (
            (labels, name),
            (plain, name.casefold()),
            (last_parts, name.casefold()),
        ):
            if wanted in names:
                return names.index(wanted)
        return None

    return request.only_wanted([find(request.column(side).strip()) for side in (SOURCE, TARGET)])


def named_columns(labels: Sequence[str], request: Request, where: str) -> Columns:
    """Pick the columns by their names alone. Where that fails, return those of a language."""
    first = by_language(labels, request.langs, where)
    for columns in (
        first,
        by_plain_role(labels),
        by_mention(labels, request.langs),
        by_role(labels),
    ):
        if request.is_met(columns):
            return request.only_wanted(columns)
    return request.only_wanted(first)


def code_columns(
    labels: Sequence[str], columns: Columns, langs: Direction, contents: Contents
) -> list[int]:
    """Find the two columns that give each row's languages, unless the sides' names give them."""
    if len(labels) < 4:
        return []
    names = [labels[at] for at in columns if at is not None]
    if len(names) < 2 or None not in by_mention(names, langs):
        return []
    codes = [at for at in range(len(labels)) if at not in columns and contents(at) == Content.CODES]
    if len(codes) != 2:
        return []
    # They stand in the order of the sentences: source_lang, target_lang, source, target.
    roles = by_role(
        [labels[at].lower().replace("language", "").replace("lang", "") for at in codes]
    )
    if None not in roles:
        return codes[::-1] if roles[SOURCE] else codes
    return [] if any(labels) else codes


@functools.lru_cache(1000)
def is_other_way_round(codes: tuple[str, ...], langs: Direction) -> bool | None:
    """Compare a row's two language codes with -s and -t. None means other languages."""
    for reverse, order in ((False, langs), (True, langs[::-1])):
        if all(is_named_after(code, lang, langs) for code, lang in zip(codes, order, strict=True)):
            return reverse
    return None


def other_languages(where: str, codes: Sequence[str], request: Request) -> UserError:
    return UserError(
        f"{where} gives its languages as {codes[0][:30]!r} and {codes[1][:30]!r}, but expected "
        f"{' and '.join(request.langs)}. Check -s and -t. To read every row whatever its codes, "
        "name the source and the target with --columns A,B."
    )


def _is_candidate(label: str, langs: Direction) -> bool:
    """Tell whether a label could be picked, so that other columns need not be read."""
    matches = by_language([label], langs, ""), by_mention([label], langs), by_role([label])
    return any(columns != [None, None] for columns in (*matches, by_plain_role([label])))


def _no_choice(
    labels: Sequence[str], request: Request, contents: Contents, where: str, kind: str
) -> UserError:
    columns = named_columns(labels, request, where)
    missing = [request.langs[side] or "the text" for side in request.sides if columns[side] is None]
    if missing:
        fault = f"has no {kind} for {' or '.join(missing)}"
    else:
        chosen = [at for at in columns if at is not None]
        at = next((at for at in chosen if contents(at) != Content.SENTENCES), chosen[0])
        fault = f"has {contents(at)} in its {kind} {labels[at]!r}, where sentences are expected"
    return UserError(f"{where} {fault}. It has: {show_cells(labels)}. {request.advice}")
