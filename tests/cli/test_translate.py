"""Whatever `translate` is given, line N of its output belongs to line N of its input."""

import gzip
import json
import os
import pty
import shutil
import subprocess
import sys
import termios

import pytest

from pipetrain.cli import reading
from pipetrain.cli.main import main
from tests.command import COMMAND, in_process, pipetrain
from tests.toy import TOY

ODD = [
    "a\rb",
    "a\x85b",
    "a\u2028b",
    "a\fb",
    "a\tb",
    "a\0b",
    "a </s> b",
    "<s> <unk> <pad>",
    "日本語",
]


@pytest.fixture
def translate(toy_run, tmp_path):
    def run(content, *flags, name="input.txt", status=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        flags = ["--path", toy_run, "--input", tmp_path / name, *flags]
        return in_process("translate", *flags, status=status)

    return run


def test_blank_lines_and_empty_files(translate):
    first, blank, second, end = translate("a b c\n\nd e f\n").stdout.split("\n")
    assert first and second and first != second and blank == end == ""
    assert translate("").stdout == ""
    assert translate(" \t\n").stdout == "\n"


def test_files_as_users_save_them(translate):
    clean = translate("a b c\nd e f\n").stdout
    assert translate("\ufeffa b c\r\nd e f").stdout == clean
    assert translate(gzip.compress(b"a b c\nd e f\n"), name="input.gz").stdout == clean


def test_nothing_in_a_line_shifts_the_output(translate):
    marker = translate("d e f\n").stdout.strip()
    done = translate("".join(f"{line}\nd e f\n" for line in [*ODD, "a " * 2000]))
    assert done.stdout.splitlines()[1::2] == [marker] * (len(ODD) + 1)


def test_a_sentence_alone_in_a_batch_or_on_another_split(translate, toy, monkeypatch):
    text = (toy / "test.de").read_text()
    together = translate(text).stdout
    assert len(set(together.splitlines())) > 6
    assert translate(text, "--batch-size", 1).stdout == together
    assert translate(text, "--pipeline-devices", "0,1,0", "--cpu").stdout == together
    monkeypatch.setattr(reading, "BLOCK_LINES", 5)
    assert translate(text).stdout == together


def test_decoding_flags_replace_those_of_the_checkpoint(translate):
    def words(*flags):
        return len(translate("a b c d e\n", *flags).stdout.split())

    assert words("--max-len-b", 2) == 2
    assert words("--min-len", 99) == 10  # The run's --max-len-b.
    assert words("--min-len", 99, "--max-len-a", 1, "--max-len-b", 1) == 7


@pytest.mark.parametrize("content", ["a\nä\n".encode("latin-1"), "a\nb\n".encode("utf-16")])
def test_other_encodings_are_refused_and_the_output_file_is_kept(content, translate, tmp_path):
    (tmp_path / "out").write_text("earlier\n")
    error = translate(content, "--output", tmp_path / "out", status=2).stderr
    assert "input.txt, line" in error and "UTF-8" in error
    assert (tmp_path / "out").read_text() == "earlier\n"


def test_the_output_may_be_compressed(translate, tmp_path):
    expected = translate("a b c\n").stdout
    translate("a b c\n", "--output", tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--path", "another"], "--path is given more than once"),
        (["--input", "missing"], "cannot read missing"),
        (["--output", "missing/out"], "cannot write"),
        (["-s", "en", "-t", "de"], "translates de to en"),
        (["--beam", 100_000], "1000"),
        (["--nbest", 2], "Add --json"),
        (["--nbest", 6, "--json"], "Give --beam 6"),
        (["--sampling-topk", 5], "Add --sampling"),
        (["--sampling", "--beam", 4], "--nbest 4"),
        (["--sampling", "--sampling-topp", 1.5], "from -1 to 1"),
        (["--temperature", 0], "--temperature is 0"),
    ],
)
def test_refusals(flags, message, translate):
    assert message in translate("a\n", *flags, status=2).stderr.replace(",", "")


def test_json_has_one_object_for_each_line_with_the_best_hypothesis_first(translate):
    text = "a b c\n\nd e f\n"
    rows = map(json.loads, translate(text, "--json", "--nbest", 3).stdout.splitlines())
    first, blank, second = (row["hypotheses"] for row in rows)
    assert [own[0]["text"] for own in (first, blank, second)] == translate(text).stdout.splitlines()
    assert blank == [{"text": "", "score": 0}] and len({row["text"] for row in first}) == 3
    assert 0 > first[0]["score"] > first[1]["score"] > first[2]["score"]


def test_a_file_has_a_bar_on_a_terminal_and_a_line_now_and_then_elsewhere(
    toy, toy_run, translate, monkeypatch
):
    assert translate("a b c\n").stderr == ""
    with monkeypatch.context() as patch:
        patch.setattr("pipetrain.cli.sessions._LOG_INTERVAL", 0)
        assert "translating: 2 sentences so far" in translate("a b c\n\n").stderr
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with (
        os.fdopen(screen, "rb", 0) as shown,
        os.fdopen(terminal, "w") as stderr,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", stderr)
        assert main(["translate", "--path", str(toy_run), "--input", str(toy / "test.de")]) == 0
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += shown.read(4096)
    assert b"translating" in text and b"0/12" in text


def test_unknown_words_are_pointed_out(translate):
    assert "of the tokens are unknown" in translate("none of these words\n").stderr


def test_each_line_of_a_pipe_is_answered_before_the_next_arrives(toy_run, translate):
    expected = translate("a b c\n").stdout
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "translate", "--path", toy_run], **pipes) as process:
        for _ in range(2):
            print("a b c", file=process.stdin, flush=True)
            assert process.stdout.readline() == expected
        assert process.communicate(timeout=60) == ("", None)
    assert process.returncode == 0


def test_cyrillic_in_an_odd_folder_under_the_c_locale(tmp_path):
    data = tmp_path / "usér 数据,a=b"
    data.mkdir()
    for split in ("train", "valid"):
        (data / f"{split}.de").write_text("да да\nнет\n" * 8, encoding="utf-8")
        (data / f"{split}.en").write_text("так так\nні\n" * 8, encoding="utf-8")
    data.chmod(0o555)
    run, plain = tmp_path / "прогон ${x}", {"LC_ALL": "C", "LANG": "C"}
    flags = [*TOY, "--bpe", "sentencepiece", "--max-update", 40, "--dropout", 0]
    pipetrain("train", f"{data}{os.sep}", *flags, "--save-dir", run, env=plain)
    data.chmod(0o755)
    shutil.rmtree(data)  # A checkpoint has its own vocabulary and tokeniser.
    assert pipetrain("translate", "--path", run, stdin="нет\n", env=plain).stdout == "ні\n"
