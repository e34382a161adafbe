"""Gives the distilled corpus to ranks on hosts that do not see the run's folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipetrain.distilling.run_folder import ORIGIN
from pipetrain.runtime.team import Team

_PIECE_CHARACTERS = 1 << 22


@contextmanager
def corpus_on_every_rank(root: Path, team: Team) -> Iterator[Path]:
    """Yield the leader's folder `root`, or a temporary copy in a rank that cannot read it."""
    is_here = _read_origin(root) == team.run_on_leader(lambda: _read_origin(root))
    if not team.highest(int(not is_here)):
        yield root
        return
    pieces = _pieces(root)
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as copy:
        while piece := team.run_on_leader(lambda: next(pieces, None)):
            if not is_here:
                path = Path(copy, piece[0])
                path.parent.mkdir(exist_ok=True)
                with path.open("a", encoding="utf-8", newline="") as file:
                    file.write(piece[1])
        yield root if is_here else Path(copy)


def _read_origin(root: Path) -> str:
    with suppress(OSError):
        return (root / ORIGIN).read_text(encoding="utf-8")
    return ""


def _pieces(root: Path) -> Iterator[tuple[str, str]]:
    """Yield the text of all files in pieces, each with its file's name under `root`."""
    for path in sorted(filter(Path.is_file, root.rglob("*"))):
        name = str(path.relative_to(root))
        yield name, ""  # A file may be empty.
        with path.open(encoding="utf-8", newline="") as file:
            while text := file.read(_PIECE_CHARACTERS):
                yield name, text
