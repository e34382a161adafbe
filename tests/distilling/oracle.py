"""Distilling by hand: `translate`, and a folder with its output."""

import re
import shutil

from tests.command import in_process


def lines(path):
    return path.read_text(encoding="utf-8").split("\n")[:-1]


def pairs(folder, name="train", langs=("de", "en")):
    return list(zip(*(lines(folder / f"{name}.{lang}") for lang in langs), strict=True))


def translated(teacher, path, *flags):
    """The sources with their translations, without those that are empty or were cut."""
    done = in_process("translate", "--path", teacher, "--input", path, "--cpu", *flags)
    cut = set()
    for numbers in re.findall(r"lines? ([\d, -]+): (?:cut to|the output was cut)", done.stderr):
        for first, _, last in (span.partition("-") for span in numbers.split(", ")):
            cut.update(range(int(first), int(last or first) + 1))
    both = zip(lines(path), done.stdout.split("\n")[:-1], strict=True)
    return [pair for number, pair in enumerate(both, 1) if pair[1].strip() and number not in cut]


def without_sources(rows, valid):
    return [row for row in rows if row[0] not in {source for source, _ in valid}]


def write_corpus(folder, train, valid_from, langs=("de", "en")):
    folder.mkdir()
    for side, lang in enumerate(langs):
        text = "".join(f"{pair[side]}\n" for pair in train)
        (folder / f"train.{lang}").write_text(text, encoding="utf-8")
        shutil.copy(valid_from / f"valid.{lang}", folder)
    return folder
