"""`pipetrain.Translator` against the command line."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from pipetrain import Translator
from pipetrain.errors import UserError
from tests.command import in_process
from tests.fairseq.parity import FIXTURES


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ""),
        ({"beam": 2, "max_len_b": 3, "pipeline_devices": [0, 1]}, "--beam 2 --max-len-b 3"),
        ({"sampling": True, "temperature": 2, "seed": 5}, "--sampling --temperature 2 --seed 5"),
    ],
)
def test_the_commands_lines_and_scores(options, flags, toy, toy_run):
    sources, targets = ((toy / f"test.{lang}").read_text().splitlines() for lang in ("de", "en"))
    files = ["--path", toy_run, "--input", toy / "test.de"]
    scores = in_process("score", *files, "--reference", toy / "test.en").stdout.splitlines()
    expected = in_process("translate", *files, *flags.split()).stdout.splitlines()
    with Translator(toy_run, cpu=True, **options) as model:
        assert model.translate(sources) == model.translate(iter(sources)) == expected
        logprobs = [json.loads(row)["logprob"] for row in scores]
        assert model.score(sources, targets) == pytest.approx(logprobs, rel=1e-5)
        assert model.translate([]) == model.score([], []) == [] and model.translate([" "]) == [""]


def test_a_model_from_fairseq_takes_its_data():
    case = json.loads((FIXTURES / "unequal_untied.json").read_text("utf-8"))["decodings"][0]
    options = {"beam": 4, "max_len_a": 1.2, "max_len_b": 3, "remove_bpe": True, "cpu": True}
    model = Translator(FIXTURES / "unequal_untied.pt", data=FIXTURES / "separate", **options)
    with (FIXTURES / "test.de").open(encoding="utf-8") as lines:
        assert model.translate(lines) == case["hypotheses"]


def test_its_threads_end_with_it(toy_run):
    before = set(threading.enumerate())
    model, dropped = Translator(toy_run), Translator(toy_run)
    assert set(threading.enumerate()) > before
    model.close()
    del dropped
    assert set(threading.enumerate()) <= before
    with pytest.raises(UserError, match="closed"):
        model.translate(["a"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: Translator(run, baem=2), "Did you mean beam"),
        (lambda run: Translator(run, beam=0), "beam is 0"),
        (lambda run: Translator(run, nbest=2), "translate --json"),
        (lambda run: Translator(run, pipeline_backend="native"), "streams"),
        (lambda run: Translator([run]), "expected a path"),
        (lambda run: Translator(run).translate("a b"), "expected a list of strings"),
        (lambda run: Translator(run).translate(["a", None]), r"sentences\[1\]"),
        (lambda run: Translator(run).score(["a"], []), "1 sources and 0 targets"),
    ],
)
def test_refusals(use, message, toy_run):
    with pytest.raises(UserError, match=message):
        use(toy_run)


def test_the_package_names_it_without_importing_torch():
    code = "import sys, pipetrain; print('Translator' in pipetrain.__all__, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_at_once(toy_run):
    with Translator(toy_run) as model:
        expected = model.translate(["a b"])
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                model.translate(["a b"])
            except UserError as error:
                model.close()
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert model.translate(["a b"]) == expected


def test_a_forked_child_can_make_its_own(toy_run):
    code = """if True:
        import os, signal, sys, torch, pipetrain
        torch.set_num_threads(2)
        def work():
            torch.ones(1_000_000).exp()  # This is large enough for torch's own threads.
            return model.translate(["a b"])
        model = pipetrain.Translator(sys.argv[1], cpu=True)
        expected = work()
        if not (child := os.fork()):
            signal.alarm(30)
            model = pipetrain.Translator(sys.argv[1], cpu=True)
            os._exit(work() != expected)
        sys.exit(os.waitpid(child, 0)[1] != 0)
    """
    assert subprocess.run([sys.executable, "-c", code, toy_run], check=False).returncode == 0
