"""Chooses the source and the target among a table's named columns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipetrain.data.tables.contents import Content
from pipetrain.data.tables.labels import (
    is_named_after,
    language_in_label,
    match_language,
    match_mention,
    match_role,
    match_source_target,
    names_verdict,
)
from pipetrain.data.tables.request import (
    REJECTED,
    SOURCE,
    TARGET,
    Columns,
    TableRequest,
    quote_cells,
)
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

ColumnClassifier = Callable[[int], Content]
"""A function that says what a column holds. A call may read much of the file."""

_ROW_NUMBERS = ("id", "no", "nr")  # Also the codes of Indonesian, Norwegian and Ndebele.


def choose_columns(
    labels: Sequence[str],
    request: TableRequest,
    classify: ColumnClassifier,
    where: str,
    kind: str = "column",
) -> Columns:
    """Pick the columns by --columns, or else by their names among those that hold sentences."""
    if request.columns:
        if request.has_columns(columns := columns_from_flag(labels, request)):
            return columns
        missing = next(side for side in request.sides if columns[side] is None)
        raise _unknown_column_error(labels, request, missing, where, kind)

    def holds_sentences(col: int) -> bool:
        return classify(col) == Content.SENTENCES

    def is_acceptable(col: int) -> bool:
        if classify(col) in (Content.NUMBERS, Content.IDENTIFIERS):
            # With no other column, the task may well be to spell numbers.
            return len(labels) <= 2 and labels[col].strip(" .").lower() not in _ROW_NUMBERS
        return classify(col) in (Content.SENTENCES, Content.CATEGORIES, Content.NOTHING)

    candidates = [col for col, label in enumerate(labels) if _is_candidate(label, request.langs)]
    for accepts in (holds_sentences, is_acceptable):
        kept = [
            label if col in candidates and accepts(col) else "" for col, label in enumerate(labels)
        ]
        if request.has_columns(columns := columns_by_name(kept, request, where)):
            return columns
    if not request.is_pair:
        texts = [col for col in range(len(labels)) if holds_sentences(col)]
        if len(texts) == 1 and not language_in_label(labels[texts[0]]):
            return request.keep_wanted(texts * 2)
    raise _no_columns_error(labels, request, classify, where, kind)


def choose_rejected(
    labels: Sequence[str], columns: Columns, request: TableRequest, where: str, kind: str = "column"
) -> int | None:
    """Pick the column of the rejected translations, if they are wanted and there is one."""
    if not request.with_rejected:
        return None
    if request.columns[REJECTED:]:
        if (column := _find_column(labels, request.column(REJECTED))) is None and kind != "key":
            raise _unknown_column_error(labels, request, REJECTED, where, kind)
        return column
    named = [col for col in _verdict_columns(labels, "rejected", request) if col not in columns]
    if len(named) > 1:
        raise UserError(
            f"{where} has both {labels[named[0]]!r} and {labels[named[1]]!r}. {request.advice}"
        )
    return named[0] if named else None


def columns_from_flag(labels: Sequence[str], request: TableRequest) -> Columns:
    """Look up the source and the target that --columns names."""
    return request.keep_wanted(
        [_find_column(labels, request.column(side)) for side in (SOURCE, TARGET)]
    )


def _find_column(labels: Sequence[str], name: str) -> int | None:
    """Look up a number or a name, which may differ in case. A nested key may lack its parent."""
    if (name := name.strip()).isdecimal():
        return int(name) - 1 if len(name) < 9 and int(name) <= len(labels) else None
    plain = [label.strip().casefold() for label in labels]
    last_parts = [label.rpartition(".")[2] for label in plain]
    for names, wanted in ((labels, name), (plain, name.casefold()), (last_parts, name.casefold())):
        if wanted in names:
            return names.index(wanted)
    return None


def columns_by_name(labels: Sequence[str], request: TableRequest, where: str) -> Columns:
    """Pick the columns by their names alone. A side that no name fits may be None.

    A column `chosen` is the target if rejected translations are read too, or if no other is.
    """
    chosen, rejected = (_verdict_columns(labels, word, request) for word in ("chosen", "rejected"))
    labels = ["" if col in rejected else label for col, label in enumerate(labels)]
    columns = _match_sides(labels, request, where)
    if len(chosen) != 1 or (request.has_columns(columns) and not request.with_rejected):
        return columns
    source = _match_sides(labels, replace(request, sides=(SOURCE,)), where)[SOURCE]
    with_chosen = request.keep_wanted([source, chosen[0]])
    return with_chosen if request.has_columns(with_chosen) else columns


def _verdict_columns(labels: Sequence[str], verdict: str, request: TableRequest) -> list[int]:
    """List the columns that are named as the "chosen" or the "rejected" translation."""
    return [col for col, label in enumerate(labels) if names_verdict(label, verdict, request.langs)]


def _match_sides(labels: Sequence[str], request: TableRequest, where: str) -> Columns:
    """Pick the columns by the first kind of name that fits all the wanted sides."""
    first = match_language(labels, request.langs, where)
    for columns in (
        first,
        match_source_target(labels),
        match_mention(labels, request.langs),
        match_role(labels),
    ):
        if request.has_columns(columns):
            return request.keep_wanted(columns)
    return request.keep_wanted(first)


def language_code_columns(
    labels: Sequence[str], columns: Columns, request: TableRequest, classify: ColumnClassifier
) -> list[int]:
    """Find the two columns that give each row's languages, unless the sides are known already."""
    if request.columns or len(labels) < 4:
        return []
    names = [labels[col] for col in columns if col is not None]
    if len(names) < 2 or None not in match_mention(names, request.langs):
        return []
    others = [col for col in range(len(labels)) if col not in columns]
    codes = [col for col in others if classify(col) == Content.CODES]
    if len(codes) != 2:
        return []
    # Codes stand in the order of the sentences: source_lang, target_lang, source, target.
    roles = match_role(
        [labels[col].lower().replace("language", "").replace("lang", "") for col in codes]
    )
    if None not in roles:
        return codes[::-1] if roles[SOURCE] else codes
    return [] if any(labels) else codes


def order_by_codes(
    pair: list[str], codes: tuple[str, ...], request: TableRequest, where: str
) -> list[str]:
    """Put a row's source first, going by the row's own two language codes.

    A row that is turned round loses its rejected translation, which is in the wrong language.
    """
    if (reverse := _codes_are_reversed(codes, request.langs)) is None:
        raise UserError(
            f"{where} gives its languages as {codes[0][:30]!r} and {codes[1][:30]!r}, but expected "
            f"{' and '.join(request.langs)}. Check -s and -t. To read every row whatever its "
            "codes, name the source and the target with --columns A,B."
        )
    return [pair[TARGET], pair[SOURCE]] if reverse else pair


@functools.lru_cache(1000)
def _codes_are_reversed(codes: tuple[str, ...], langs: Direction) -> bool | None:
    """Compare a row's two language codes with -s and -t. None means other languages."""
    for reverse, order in ((False, langs), (True, langs[::-1])):
        if all(is_named_after(code, lang, langs) for code, lang in zip(codes, order, strict=True)):
            return reverse
    return None


def _is_candidate(label: str, langs: Direction) -> bool:
    """Tell whether a label could be picked, so that other columns need not be read."""
    if names_verdict(label, "chosen", langs):
        return True
    matches = match_language([label], langs, ""), match_mention([label], langs), match_role([label])
    return any(columns != [None, None] for columns in (*matches, match_source_target([label])))


def _unknown_column_error(
    labels: Sequence[str], request: TableRequest, side: int, where: str, kind: str
) -> UserError:
    return UserError(
        f"{where} has no {kind} {request.column(side)!r}, which --columns names. It has: "
        f"{quote_cells(labels)}. {request.advice}"
    )


def _no_columns_error(
    labels: Sequence[str], request: TableRequest, classify: ColumnClassifier, where: str, kind: str
) -> UserError:
    """Make the error for a side that has no column, or whose column holds no sentences."""
    columns = columns_by_name(labels, request, where)
    missing = [request.langs[side] or "the text" for side in request.sides if columns[side] is None]
    if missing:
        fault = f"has no {kind} for {' or '.join(missing)}"
    else:
        chosen = [col for col in columns if col is not None]
        col = next((col for col in chosen if classify(col) != Content.SENTENCES), chosen[0])
        fault = f"has {classify(col)} in its {kind} {labels[col]!r}, where sentences are expected"
    return UserError(f"{where} {fault}. It has: {quote_cells(labels)}. {request.advice}")
