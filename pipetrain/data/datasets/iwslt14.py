"""IWSLT14 German-English, cleaned and split by fairseq's recipe."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from pipetrain.data.corpora.split import check_aligned
from pipetrain.data.datasets.download import download, extract_files, write_splits
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.segmenter import moses_tokenize
from pipetrain.data.workers import map_lines
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

URL = "https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz"
MERGES = 10_000
PUBLISHED_SIZES = {"train": 160_239, "valid": 7_283, "test": 6_750}
TRAIN_FILE = "train.tags.de-en.{}"
TEST_FILES = [
    f"IWSLT14.{name}.de-en.{{}}.xml"
    for name in ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
]
_LANGS = ("de", "en")
_MAX_WORDS, _MAX_RATIO, _VALID_EVERY = 175, 1.5, 23


def fetch(copy: Path | None, folder: Path, workers: int | None) -> dict[str, Path]:
    """Put tokenised, lower-cased text in `folder`, and return each split's prefix."""
    remedy = (
        f"On a machine with a network, download {URL},\n"
        "  copy it here, and run this command again with --from de-en.tgz."
    )
    if copy is None:
        download(URL, copy := folder / "de-en.tgz", remedy)
    elif (copy / "de-en.tgz").is_file():
        copy /= "de-en.tgz"
    names = [name.format(lang) for name in (TRAIN_FILE, *TEST_FILES) for lang in _LANGS]
    extract_files(copy, names, folder, remedy)

    pairs = [pair for pair in _read_pairs(folder, TRAIN_FILE, workers) if _is_clean(*pair)]
    splits = {
        "train": [pair for number, pair in enumerate(pairs, 1) if number % _VALID_EVERY],
        "valid": pairs[_VALID_EVERY - 1 :: _VALID_EVERY],
        "test": [pair for name in TEST_FILES for pair in _read_pairs(folder, name, workers)],
    }
    if not pairs:
        raise UserError(f"{copy} holds no training pairs.\n  {remedy}")
    # No checksum of the archive is known, so the published sizes stand in for one.
    if (sizes := {name: len(split) for name, split in splits.items()}) != PUBLISHED_SIZES:
        log.warning(
            f"this archive gives {_format_sizes(sizes)} pairs, and the published corpus has "
            f"{_format_sizes(PUBLISHED_SIZES)}. "
            "The larger the difference, the less the scores compare."
        )
    return write_splits(folder, splits)


def _read_pairs(folder: Path, name: str, workers: int | None) -> Iterator[tuple[str, str]]:
    """Read and tokenise the German and the English file whose names fit the pattern `name`."""
    sides = []
    for lang in _LANGS:
        path = folder / name.format(lang)
        lines = list((_talk_lines if name == TRAIN_FILE else _segment_lines)(read_lines(path)))
        blocks = map_lines(
            partial(_tokenize, lang),
            lines,
            label=f"tokenising {path.name}",
            total=len(lines),
            workers=workers,
            slow=True,
        )
        sides.append([line for block in blocks for line in block])
    source, target = (Path(name.format(lang)) for lang in _LANGS)
    check_aligned(source, len(sides[0]), target, len(sides[1]))
    return zip(sides[0], sides[1], strict=True)


def _talk_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield a training file's text, without its metadata lines and tags."""
    for line in lines:
        if not re.search("<(url|talkid|keywords)>", line):
            yield re.sub("</?(title|description)>", "", line)


def _segment_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield the text of each <seg> in a test file."""
    # Entities stay as they are written, since the recipe reads these files as lines, not as XML.
    for line in lines:
        if "<seg id" in line:
            yield re.sub(r'<seg id="\d*">|</seg>', "", line).replace("\u2019", "'").strip()


def _tokenize(lang: str, lines: list[str]) -> list[str]:
    """Tokenise with Moses and lower-case, as the recipe does."""
    tokenized = (moses_tokenize(line, lang, split_dashes=False) for line in lines)
    # The recipe's Perl script splits off a line's last full stop even after an abbreviation.
    return [re.sub(r"(?<=[^ .])\.$", " .", line).lower() for line in tokenized]


def _is_clean(german: str, english: str) -> bool:
    """Tell whether a pair passes the recipe's limits on length and on the ratio of lengths."""
    shorter, longer = sorted((len(german.split()), len(english.split())))
    return shorter >= 1 and longer <= min(_MAX_WORDS, _MAX_RATIO * shorter)


def _format_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{size:,} {name}" for name, size in sizes.items())
