"""Tables whose sides could be mistaken."""

import pytest

from tests.command import in_process

PAIRS = [(f"Der Hund {n} läuft weg", f"The dog {n} runs off") for n in ("A", "B", "C", "D")]


def prepare(folder, rows, status=0):
    table = folder / "pairs.tsv"
    table.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--destdir", folder / "out"]
    return in_process("prepare", "--trainpref", table, *flags, status=status).stderr


@pytest.mark.parametrize("header", [("Ziel", "Quelle"), ("Traduction", "Original")])
def test_a_header_in_another_language_names_the_sides(header, tmp_path):
    prepare(tmp_path, [header, *(pair[::-1] for pair in PAIRS)])
    words = (tmp_path / "out/dict.de.txt").read_text(encoding="utf-8").split()
    assert "Hund" in words and not set(header) & set(words)


def test_a_column_of_speakers_is_not_taken_for_the_source(tmp_path):
    rows = [(f"Speaker {number}", *pair) for number, pair in enumerate(PAIRS)]
    assert "--columns" in prepare(tmp_path, rows, status=2)
