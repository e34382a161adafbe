import subprocess

import pytest
import yaml

from tests.backends.runs import running
from tests.command import COMMAND, in_process, metrics
from tests.toy import TOY, history


def sweep(toy, folder, *words, status=0):
    return in_process("train", toy, *TOY, "--save-dir", folder, "--multirun", *words, status=status)


def test_each_combination_is_the_run_that_its_values_give(toy, train, tmp_path):
    words = ["optimization.lr=0.01,1e-3", "optimization.adam_betas=[0.9,0.98],[0.5,0.9]"]
    flags = ["--max-update", 4, "--validate-interval-updates", 2]
    header, *rows = map(str.split, sweep(toy, tmp_path / "all", *words, *flags).stdout.splitlines())
    assert header[2:] == ["update", "loss", "ppl", "folder"] and len(rows) == 4
    assert len({row[3] for row in rows}) == len(list((tmp_path / "all").iterdir())) == 4

    train("--lr", 1e-3, "--adam-betas", "0.5,0.9", *flags)
    assert rows[3][:2] == ["0.001", "[0.5,0.9]"] and history(rows[3][5]) == history(
        tmp_path / "run"
    )
    best = min(metrics(tmp_path / "run", "valid"), key=lambda row: row["loss"])
    assert rows[3][2:4] == [str(best["num_updates"]), f"{best['loss']:.3f}"]


def test_a_wider_sweep_resumes_and_a_failed_run_stops_no_other(toy, tmp_path):
    sweep(toy, tmp_path, "common.seed=range(1,3)", "--max-update", 1)
    (tmp_path / "seed=0").write_text("mine")
    done = sweep(toy, tmp_path, "common.seed=0,2,3", "--max-update", 1, status=1)
    assert [line.split()[1] for line in done.stdout.splitlines()] == ["update", "failed", "1", "1"]
    assert done.stderr.count("resuming from") == 1 and (tmp_path / "seed=0").read_text() == "mine"


def test_a_value_stays_text_and_inside_the_folder(toy, tmp_path):
    sweep(toy, tmp_path, "data.source_prefix='../a, ','${b}'", "--max-update", 1)
    configs = sorted(path.read_text() for path in tmp_path.glob("*/config.yaml"))
    assert '"../a, "' in configs[0] and "${b}" in configs[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a key with several values"),
        (["model.dropout=0.1,7"], "model.dropout is 7"),
        (["common.seed=1,2", "common.seed=3"], "undo the sweep"),
        (["common.seed=range(1,100000000000)"], "over 1,000 runs"),
        (["common.seed=1,[2"], "cannot read the sweep"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_run(toy, tmp_path, words, message):
    assert message in sweep(toy, tmp_path / "all", *words, status=2).stderr
    assert not (tmp_path / "all").exists()


def test_a_signal_saves_the_run_and_ends_the_sweep(toy, tmp_path):
    with running([*COMMAND, "train", toy, *TOY, "-m", "common.seed=1,2"], cwd=tmp_path) as run:
        run.until("num_updates 2")
        run.process.terminate()
        assert run.status() == 143 and "stopped  checkpoints/seed=1" in run.shown
    assert [path.parent.name for path in tmp_path.glob("*/*/*last*")] == ["seed=1"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("tra", ["train", "translate"]),
        ("train --pipeline-bal", ["--pipeline-balance"]),
        ("train --pipeline-backend r", ["rpc"]),
    ],
)
def test_bash_completes_commands_flags_and_values(line, offered):
    script = in_process("--completion", "bash").stdout
    script += f"""
        COMP_WORDS=(pipetrain {line}); COMP_CWORD={len(line.split())}
        _shtab_pipetrain; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    assert sorted(done.stdout.split()) == offered


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        (
            "data.path=2019_01,1.10,1.1,1e3,007,True,NaN",
            ["2019_01", "1.10", "1.1", "1e3", "007", "True", "NaN"],
        ),
        ("data.path=choice(1.10, 1.1)", ["1.10", "1.1"]),
        (r"data.path='1,2.0',a\,1.10,range", ["1,2.0", "a,1.10", "range"]),
        ("data.user_defined_symbols=[007,1.10],[1e3]", [["007", "1.10"], ["1e3"]]),
        (
            "data.corpora=[{path:2019_01}],[{path:'a b',weight:2}]",
            [[{"path": "2019_01"}], [{"path": "a b", "weight": 2}]],
        ),
    ],
)
def test_text_that_looks_like_a_number_stays_as_typed(sweep, values):
    flags = ["-s", "de", "-t", "en", "--optimizer", "adam", "--print-config"]
    configs = yaml.safe_load_all(in_process("train", "--multirun", sweep, *flags).stdout)
    field = sweep.partition("=")[0].removeprefix("data.")
    assert [config["data"][field] for config in configs] == values
