"""Warnings that name the lines of which something could not be translated."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from pipetrain.schema import Config

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 40


@dataclass
class LostText:
    """The numbers, counted from 1, of the lines that were cut or had unknown characters."""

    cut_sources: set[int] = field(default_factory=set)
    cut_translations: set[int] = field(default_factory=set)
    unreadable: set[int] = field(default_factory=set)
    characters: set[str] = field(default_factory=set)
    """The characters that make the lines unreadable."""

    def note_unreadable(self, line: int, characters: str) -> None:
        """Record a line's unknown characters, if it has any."""
        if characters:
            self.unreadable.add(line)
            self.characters.update(characters)

    def warn(self, config: Config, name: str = "") -> None:
        """Log one warning for each kind of loss. `name` is that of the split or file."""

        def describe(numbers: set[int]) -> str:
            if not name:
                return _format_lines(numbers)
            return f"{len(numbers):,} of the lines of {name} ({_format_lines(numbers)})"

        if self.cut_sources:
            log.warning(
                f"{describe(self.cut_sources)}: cut to the {config.model.max_source_positions:,} "
                "tokens that the model reads. --split-sentences true translates a line in parts."
            )
        if self.cut_translations:
            log.warning(
                f"{describe(self.cut_translations)}: the output was cut at the length limit. The "
                "model may be repeating itself; if not, raise --max-len-a or --max-len-b, up to "
                f"the {config.model.max_target_positions:,} tokens that it can write."
            )
        if self.unreadable:
            shown = [c if c.isprintable() else f"U+{ord(c):04X}" for c in sorted(self.characters)]
            more = " ..." if len(shown) > _MOST_CHARACTERS else ""
            log.warning(
                f"{describe(self.unreadable)}: the model cannot read these characters, which its "
                f"vocabulary lacks: {' '.join(shown[:_MOST_CHARACTERS])}{more}"
            )


def _format_lines(numbers: Iterable[int]) -> str:
    """Format line numbers, as in `line 4` or `lines 1-3, 7, 9`."""
    ordered = sorted(numbers)
    if len(ordered) == 1:
        return f"line {ordered[0]}"
    ranges = []
    for _, group in groupby(enumerate(ordered), lambda item: item[1] - item[0]):
        first, *rest = (number for _, number in group)
        ranges.append(f"{first}-{rest[-1]}" if rest[1:] else ", ".join(map(str, [first, *rest])))
    return f"lines {', '.join(ranges)}"
