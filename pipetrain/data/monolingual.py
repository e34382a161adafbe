"""Finds the source text of --monolingual."""

from contextlib import suppress
from pathlib import Path

from pipetrain.data.caching.entries import cache_entry
from pipetrain.data.corpora.bitext import (
    UNSUPPORTED_TABLES,
    Bitext,
    unsupported_format_error,
    write_table,
)
from pipetrain.data.tables.request import SOURCE
from pipetrain.data.tables.table import READERS, Table
from pipetrain.data.text import name_and_ending, refuse_unreadable
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.system.home import expand_home


def find_monolingual(name: str, direction: Direction, data: DataConfig) -> Path:
    """Return the file with one source on each line. A table is converted once, into the cache."""
    path = expand_home(name).absolute()
    with refuse_unreadable(path):
        path.stat()
    if not path.is_file():
        raise UserError(
            f"--monolingual {name} is not a regular file. Expected a file with a source on each "
            "line, or several with commas between them."
        )
    ending = name_and_ending(path)[1].lower()
    if ending in UNSUPPORTED_TABLES:
        raise unsupported_format_error(path)
    if ending == direction[1].lower():
        raise UserError(
            f"--monolingual {name} ends in the target language, but the teacher needs text in "
            f"{direction[0]}. If it is such text, rename it."
        )
    if ending not in READERS:
        return path
    columns = tuple(data.columns or ())
    try:
        return _read_table(path, direction, columns)
    except UserError:
        if len(columns) > 1:  # They name DATA's pair, and this table may have other columns.
            with suppress(UserError):
                return _read_table(path, direction, ())
        raise


def _read_table(path: Path, direction: Direction, columns: tuple[str, ...]) -> Path:
    table = Table((path,), direction, columns, (SOURCE,))
    entry = cache_entry(table.key, lambda staging: write_table(table, staging / "text"))
    return Bitext.from_table(table, entry / "text").source
