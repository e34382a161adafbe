"""`pipetrain report --html`: the page in a real browser, its size, and what it may replace."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from benchmarks.report import MOST_BYTES, write_long_run
from pipetrain.reporting.run_files import TRACE, write_run_file
from pipetrain.reporting.worst_sentences import (
    ScoredSentence,
    WorstSentences,
    write_worst_sentences,
)
from pipetrain.run_report.curves import downsample
from tests.command import in_process
from tests.toy import contents

pytest.importorskip("matplotlib")

MARKUP = [
    "<script>document.body.remove()</script>",
    '</td></table><img src="x" onerror="document.body.remove()">',
    "<b>bold</b> &amp; {{ 1 + 1 }} <!-- $x^2$",
]


class Document(HTMLParser):
    """A page's elements, its pieces of text, and the addresses that it names."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


def write_page(tmp_path, *runs):
    in_process("report", *runs, "--html", tmp_path / "report.html")
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def open_in_chromium(page, profile):
    """Return the document that the browser has made of a file."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = ["--headless", "--dump-dom", "--disable-gpu", "--disable-quic", "--no-first-run"]
    flags += ["--disable-sync", "--disable-background-networking", "--disable-component-update"]
    if os.geteuid() == 0:  # Chromium does not start as root with its sandbox.
        flags.append("--no-sandbox")
    command = [browser, *flags, f"--user-data-dir={profile}", page.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return Document(done.stdout)


def test_chromium_shows_markup_as_text(split_run, tmp_path):
    name, lane = "<u>$\\x{$ & co", "<s>$\\x{$"
    run = shutil.copytree(split_run, tmp_path / name)
    sentences = [ScoredSentence(line, *MARKUP, chrf=line) for line in range(1, 13)]
    write_worst_sentences(run, [WorstSentences("<em>", 18, sentences)])
    write_run_file(run, TRACE, (run / TRACE).read_text().replace('"cpu:0"', json.dumps(lane)))
    write_page(tmp_path, run, split_run)

    document = open_in_chromium(tmp_path / "report.html", tmp_path / "profile")
    assert [document.texts.count(text) for text in MARKUP] == [12, 12, 12]
    assert name in document.texts
    assert any(text.startswith(f"{lane}, ") for text in document.texts)
    assert not {"script", "img", "b", "u", "s", "em", "link"} & set(document.tags)
    assert all(address.startswith("#") for address in document.addresses)
    assert {"BLEU on valid", "BLEU on test", "Training loss", "backward"} <= set(document.texts)
    assert document.tags.count("svg") == document.tags.count("figure") > 8


def test_several_lanes_get_a_timeline_and_one_lane_is_told_the_flag(split_run, train, tmp_path):
    train("--max-update", 1, "--pipeline-devices", "0", "--disable-validation", name="alone")
    assert not (tmp_path / "alone" / TRACE).exists()
    page = write_page(tmp_path, split_run, tmp_path / "alone")
    assert re.findall(r">(cpu:\d), \d+% busy<", page) == ["cpu:0", "cpu:1"]
    assert "no trace of alone." in page and "--profile" in page


@pytest.mark.parametrize("updates", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_run_gives_a_small_page_that_shows_its_spike(updates, tmp_path):
    run = write_long_run(tmp_path / "run", updates)
    lines = (run / "metrics.jsonl").read_text().splitlines()
    lines[4321] = json.dumps(json.loads(lines[4321]) | {"wps": 900_000, "loss": None})
    (run / "metrics.jsonl").write_text("\n".join(lines))
    page = write_page(tmp_path, run)
    assert len(page.encode()) < MOST_BYTES
    assert ">800k<" in page.partition("target tokens per second")[2]  # The axis reaches the spike.
    assert "bits per token, × is not finite" in page


def test_downsampling_keeps_the_ends_each_spike_and_a_nan():
    values = np.random.default_rng(0).normal(size=100_000)
    values[[777, 778, 779, 60_001]] = 50, -50, np.nan, 9
    kept = downsample(values)
    assert {0, 777, 778, 779, 60_001, 99_999} <= set(kept)
    assert len(kept) < 1000 and (np.diff(kept) > 0).all()


def test_a_damaged_trace_and_a_name_that_is_not_utf8_still_give_a_page(split_run, tmp_path):
    run = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree(split_run, run, ignore=shutil.ignore_patterns("*.safetensors", "*.jsonl"))
    write_run_file(run, TRACE, '{"traceEvents": [')
    assert "no timeline" in in_process("report", run, "--html", run / "report.html").stderr
    assert "There is no trace of caf" in (run / "report.html").read_text(encoding="utf-8")
    in_process("report", run, "--html", run / "report.html")  # A page replaces a page.


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("run/metrics.jsonl", "Name a file that ends in .html"),
        ("run/checkpoint9.safetensors", "Name a file that ends in .html"),
        ("link.html", "is a link to"),
        ("hard.html", "is an input of this command"),
        ("model.html", "is not what this command writes"),
        ("missing/report.html", "there is no folder"),
    ],
)
def test_no_file_of_a_run_and_no_model_is_replaced(target, message, split_run, tmp_path):
    run = shutil.copytree(split_run, tmp_path / "run")
    (tmp_path / "link.html").symlink_to(run / "trace.json")
    (tmp_path / "hard.html").hardlink_to(run / "config.yaml")
    shutil.copy(run / "checkpoint_last.safetensors", tmp_path / "model.html")
    before = contents(tmp_path)
    done = in_process("report", run, "--html", tmp_path / target, status=2)
    assert message in done.stderr and not done.stdout
    assert contents(tmp_path) == before


def test_only_the_page_needs_matplotlib(split_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "de → en" in in_process("report", split_run).stdout
    done = in_process("report", split_run, "--html", tmp_path / "report.html", status=2)
    assert "extra plot" in done.stderr


def test_a_page_of_the_users_own_is_not_replaced(split_run, tmp_path):
    (page := tmp_path / "index.html").write_text("<!DOCTYPE html><h1>Mine</h1>")
    in_process("report", split_run, "--html", page, status=2)
    assert "Mine" in page.read_text()
