"""Reads the merges of --bpe-codes, as subword-nmt or fastBPE wrote them."""

import re
from pathlib import Path

from pipetrain.data.text import read_lines
from pipetrain.errors import UserError

_VERSION = re.compile(r"#version:\s*(0\.[12])(\.0)*(\s.*)?")
_COUNTED = re.compile(r".+[ \t][0-9]+( #fairseq:overwrite)?")
_MERGE, _FASTBPE_MERGE = re.compile(r"([^ ]+ [^ ]+)"), re.compile(r"([^ ]+ [^ ]+) [0-9]+")
_ADVICE = "Give --bpe-codes the file that subword-nmt learn-bpe or fastBPE's learnbpe wrote."


def read_merges(path: Path) -> bytes:
    """Return the merges in subword-nmt's form, checked here as that library exits on a bad line."""
    numbered = enumerate((line.strip("\r \t") for line in read_lines(path)), 1)
    lines = [(number, line) for number, line in numbered if line]
    header = _VERSION.fullmatch(lines[0][1]) if lines else None
    if header:
        del lines[0]
    if not lines:
        raise UserError(f"{path} holds no merges. {_ADVICE}")
    version = header[1] if header else None
    pattern, expected = _MERGE, "two symbols with a space between them"
    if _FASTBPE_MERGE.fullmatch(lines[0][1]):
        # fastBPE joins the end of a word to its last letter, as version 0.2 does.
        version, pattern, expected = version or "0.2", _FASTBPE_MERGE, "two symbols and a count"
    elif not header and all(_COUNTED.fullmatch(line) for _, line in lines):
        raise UserError(
            f"{path} has a symbol and a count on each line, so it is a dictionary and holds no "
            f"merges. {_ADVICE}"
        )
    merges = [f"#version: {version}"] if version else []
    for number, line in lines:
        if not (merge := pattern.fullmatch(line)) or line.startswith("#version:"):
            raise UserError(
                f"{path}, line {number}: found {line[:60]!r}, expected {expected}. {_ADVICE}"
            )
        merges.append(merge[1])
    return "".join(f"{merge}\n" for merge in merges).encode()
