"""Writes the distilled corpus, which is a folder of plain text like any other."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.text import read_lines, write_lines
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.distilling.sources import SourceCorpus, SourceText
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

TargetReader = Callable[[SourceText, SourceCorpus], Iterable[str | None]]
"""A function that yields the translation of each source, or None for one that was cut off."""

_KEPT = "kept"


class DistilledData(NamedTuple):
    settings: DataConfig
    """The settings that open the distilled corpus, as they would any other."""
    tokenizer: Tokenizer | None
    """The vocabulary that prepared DATA gives a new student, as it does any new model."""


def write_corpus(
    corpora: Sequence[SourceCorpus],
    read_targets: TargetReader,
    root: Path,
    most_pairs: int | None = None,
) -> Counter[str]:
    """Write all splits under `root`. Return the counts of the pairs left out, by the reason.

    Each training split ends after `most_pairs`.
    """
    validated = {
        _comparable(line)
        for corpus in corpora
        for text in corpus.valid.values()
        for path in (text.paths if corpus.both_ways else [text.source])
        for line in read_lines(path)
    }
    left_out = Counter[str]()
    for folder, corpus in dict(zip(_folders(corpora, root), corpora, strict=True)).items():
        folder.mkdir(exist_ok=True)
        for name, text in corpus.valid.items():
            output = Bitext.from_prefix(folder / name, corpus.direction)
            write_lines(output.source, read_lines(text.source))
            write_lines(output.target, read_lines(text.target))
        for name, texts in corpus.shards.items():
            pairs = (
                pair
                for text in texts
                for pair in zip(read_lines(text.path), read_targets(text, corpus), strict=True)
            )
            output = Bitext.from_prefix(folder / name, corpus.direction)
            counts = _write_usable_pairs(pairs, validated, corpus.both_ways, output, most_pairs)
            if not counts.pop(_KEPT, 0):
                raise UserError(
                    f"nothing of {texts[0].name} is left to train on: "
                    f"{describe_left_out(counts) or 'it is empty'}. Check the text, and what "
                    "pipetrain translate makes of it with the teacher."
                )
            left_out += counts
    return left_out


def describe_left_out(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())


def describe_corpus(data: DataConfig, corpora: Sequence[SourceCorpus], root: Path) -> DistilledData:
    """Return what a run needs to open the corpus under `root`."""
    tokenizer = next((corpus.tokenizer for corpus in corpora if corpus.tokenizer), None)
    return DistilledData(_settings(data, corpora, root), tokenizer)


def _settings(data: DataConfig, corpora: Sequence[SourceCorpus], root: Path) -> DataConfig:
    """Return the settings with which a run opens the corpus under `root` as its DATA."""
    data = replace(data, corpus=None, archive=None, columns=None, monolingual=None)
    data = replace(data, teacher=None, teacher_beam=None, teacher_quantize=None)
    paths = list(map(str, _folders(corpora, root)))
    if data.corpora:
        entries = [
            {key: value for key, value in entry.items() if key != "columns"}
            | {"path": path, "name": corpus.name}
            | dict(zip(("source_lang", "target_lang"), corpus.direction, strict=True))
            for entry, corpus, path in zip(data.corpora, corpora, paths, strict=True)
        ]
        return replace(data, corpora=entries)
    if len(paths) > 1 and ":" in str(root):
        raise UserError(
            f"a colon separates the folders of DATA, so their distilled text cannot be in {root}. "
            "Choose a --save-dir without one."
        )
    source, target = corpora[0].direction
    return replace(data, path=":".join(paths), source_lang=source, target_lang=target)


def _folders(corpora: Sequence[SourceCorpus], root: Path) -> list[Path]:
    """Return each corpus's folder: `root` for the only one, and else one with its name."""
    if len(corpora) == 1:
        return [root]
    names = [quote(corpus.name, safe=" ") for corpus in corpora]
    return [root / (name if name.strip(".") else f"_{name}") for name in names]


def _write_usable_pairs(
    pairs: Iterable[tuple[str, str | None]],
    validated: set[str],
    both_ways: bool,
    output: Bitext,
    most: int | None,
) -> Counter[str]:
    """Write the pairs that a student should learn, and count what becomes of all."""
    counts = Counter[str]()
    with (
        output.source.open("w", encoding="utf-8", newline="\n") as sources,
        output.target.open("w", encoding="utf-8", newline="\n") as targets,
    ):
        for source, target in pairs:
            if not source.strip():
                counts["without a source"] += 1
            elif _comparable(source) in validated:
                counts["whose source is in a validation set"] += 1
            elif target is None:
                counts["cut off by a length limit"] += 1
            elif not target.strip():
                counts["with an empty translation"] += 1
            elif both_ways and _comparable(target) in validated:
                counts["whose translation is in a validation set"] += 1
            else:
                counts[_KEPT] += 1
                sources.write(f"{source}\n")
                targets.write(f"{target}\n")
                if counts[_KEPT] == most:
                    break
    return counts


def _comparable(line: str) -> str:
    """Return a line without its differences in spacing and in the composition of characters."""
    return " ".join(unicodedata.normalize("NFC", line).split())
