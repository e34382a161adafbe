"""`generate` prints what real fairseq-generate printed."""

import json
import re
import shutil

import pytest

from tests.command import in_process
from tests.fairseq.parity import FIXTURES

PRINTED = json.loads((FIXTURES / "generate.json").read_text("utf-8"))


@pytest.fixture
def source_only(tmp_path):
    folder = shutil.copytree(FIXTURES / "source_only", tmp_path / "source_only")
    shutil.copy(FIXTURES / "separate/dict.en.txt", folder)
    return folder


def generate(data, cases, *flags, status=0):
    path = ":".join(str(FIXTURES / f"{case}.pt") for case in cases.split(":"))
    return in_process("generate", FIXTURES / data, "--path", path, "--cpu", *flags, status=status)


def assert_same_lines(found, expected):
    """fairseq prints sentences in the order of their lengths."""
    expected = sorted(expected, key=lambda line: int(re.match(r"(?:.-(\d+))?", line)[1] or 10**9))
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.split("\t"), theirs.split("\t")
        if ours[0][:2] in ("H-", "D-", "P-"):
            numbers = [list(map(float, fields.pop(1).split())) for fields in (ours, theirs)]
            assert numbers[0] == pytest.approx(numbers[1], rel=1e-5, abs=1.1e-4), ours
        assert ours == theirs


@pytest.mark.parametrize("command", PRINTED)
def test_every_line(command, source_only):
    data, cases, *flags = command.split()
    data = source_only if data == "source_only" else data
    split = ["--pipeline-devices", "0,1"] * (":" in cases)
    assert_same_lines(generate(data, cases, *flags, *split).stdout.splitlines(), PRINTED[command])


@pytest.mark.parametrize(
    ("name", "flags"), [("beam5", "--beam 5"), ("beam4_lenpen0.6", "--beam 4 --lenpen 0.6")]
)
def test_real_text(name, flags, reference_data):
    folder = reference_data / "fairseq-reference"
    flags = [*flags.split(), "--max-len-a", 1.2, "--max-len-b", 10, "--remove-bpe", "--cpu"]
    done = in_process(
        "generate", folder / "data-bin", "--path", folder / "trained/model.pt", *flags
    )
    expected = (folder / f"trained/{name}_bsz1.txt").read_text("utf-8").splitlines()
    assert_same_lines(done.stdout.splitlines(), expected)


def test_results_go_to_a_folder_and_a_refusal_leaves_none(tmp_path):
    flags, folder = ["--beam", 1, "--gen-subset", "valid"], tmp_path / "new/results"
    expected = generate("separate", "post_norm", *flags).stdout
    generate(
        "separate", "post_norm", *flags, "--results-path", folder, "--sampling-topk", 2, status=2
    )
    assert not folder.parent.exists()
    assert generate("separate", "post_norm", *flags, "--results-path", folder).stdout == ""
    assert (folder / "generate-valid.txt").read_text("utf-8") == expected


def test_sources_alone_have_no_references_and_need_the_models_dictionary(source_only, toy_run):
    assert (
        "only sources" in generate(source_only, "post_norm", "--score-reference", status=2).stderr
    )
    done = in_process("generate", source_only, "--path", toy_run, status=2)
    assert "is not the model's dictionary" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scoring bleu --sacrebleu-lowercase", "are for --scoring sacrebleu"),
        ("--score-reference --temperature 2", "Leave out --temperature"),
        ("--gen-subset dev2", "no dev2 split"),
        ("--print-alignment", "not implemented"),
    ],
)
def test_refusals(flags, message):
    assert message in generate("separate", "post_norm", *flags.split(), status=2).stderr
