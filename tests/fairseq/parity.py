"""Running the command line, and comparing a run with one of fairseq's."""

import json
from pathlib import Path

import pytest

from tests.command import in_process, metrics

FIXTURES = Path(__file__).parent / "fixtures"


def train(data, save_dir, *flags):
    """The log of each update."""
    in_process("train", data, *flags, "--cpu", "--log-interval", 1, "--save-dir", save_dir)
    return metrics(save_dir, "train_inner")


def evaluate(*arguments):
    return json.loads(in_process("evaluate", *arguments, "--cpu", "--json").stdout)


def assert_same_updates(found, expected, *, loss, gnorm):
    """`loss` is an absolute tolerance, in bits, and `gnorm` a relative one.

    `nll_loss` gets twice as much, since smoothing averages away part of the noise in `loss`.
    """
    for ours, theirs, tolerance in [
        ("num_updates", "update", {"abs": 0}),
        ("wpb", "ntokens", {"abs": 0}),
        ("bsz", "nsentences", {"abs": 0}),
        ("lr", "lr_logged", {"rel": 1e-12}),
        ("loss", "loss", {"abs": loss}),
        ("nll_loss", "nll_loss", {"abs": 2 * loss}),
        ("gnorm", "gnorm", {"rel": gnorm}),
    ]:
        column = [row[theirs] for row in expected]
        assert [row[ours] for row in found] == pytest.approx(column, **tolerance), ours
