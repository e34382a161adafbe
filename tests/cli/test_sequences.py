"""Random commands, slips included, in one folder that also holds a user's own files."""

import io
import random
import shutil
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from pipetrain.checkpoints.folder import CHECKPOINT_NAME, read_metadata
from pipetrain.cli.main import main
from pipetrain.reporting.run_files import FILE_LIST
from tests.toy import TOY, contents, write_toy

USERS_FILES = {
    "exp/config.yaml": "optimization:\n  clip_norm: 1\n",
    "exp/metrics.jsonl": '{"bleu": 31}\n',
    "exp/train.log": "my log\n",
    "exp/dict.en.txt": "word 1\n",
    "papers/model.safetensors": "\0 not ours",
    "papers/checkpoint3.safetensors": "\0 nor this",
    "notes.txt": "to do\n",
}
FOLDERS = ["run", "run", "tuned", "exp", "papers", "base", "text", "new/deeper", ".", "notes.txt"]
MODELS = ["run", "base", "base", "tuned", "link", "base/checkpoint_best.pt", "mean.safetensors"]
FILES = [
    *("out.txt", "mean.safetensors", "mean.safetensors", "run/out.txt", "link", "mean.pt", "exp"),
    *("base/checkpoint_best.safetensors", "run/checkpoint_last.safetensors"),
    "papers/model.safetensors",
]


def any_command(rng):
    def maybe(*flags):
        return list(flags) if rng.random() < 0.3 else []

    pick = rng.choice
    kind = pick(["train"] * 3 + ["translate", "average", "prepare", "export"])
    if kind == "train":
        start = pick([[], [], ["--finetune-from-model"], ["--restore-file"]])
        return [
            *(kind, pick(["text", "text", "other", "bin"]), *TOY, "--save-dir", pick(FOLDERS)),
            *("--max-update", rng.randint(1, 4), "--keep-last-epochs", 1),
            *(start and [*start, pick(MODELS)]),
            *maybe("--config", pick(["exp/config.yaml", "run/config.yaml"])),
            *maybe(*pick([["--no-save"], ["--lora-rank", 2], ["--lr", 0.1]])),
        ]
    if kind == "translate":
        return [kind, "--path", pick(MODELS), "--input", "text/valid.de", "--output", pick(FILES)]
    if kind == "average":
        return [kind, *rng.sample(MODELS, 2), "--output", pick([*FILES, "notes.txt"])]
    if kind == "export":
        output = pick(["sent", "sent", "exp/model.pt", "mean.pt", pick(FOLDERS), pick(FILES)])
        return [kind, "--path", pick(MODELS), "--format", "fairseq", "--output", output]
    text = pick(["text", "other"])
    return [
        *(kind, "-s", "de", "-t", "en", "--bpe", "none", "--joined-dictionary", "--workers", 1),
        *("--trainpref", f"{text}/train", "--validpref", f"{text}/{pick(['valid'] * 3 + ['no'])}"),
        *("--destdir", pick(["bin", "bin", *FOLDERS])),
    ]


def runs():
    """For each folder, the run that its checkpoints are from, its base and its data."""
    by_folder = {}
    for path in Path().rglob("checkpoint*"):
        if (progress := read_metadata(path, "progress")) and not progress["averaged"]:
            by_folder.setdefault(path.parent, set()).add(
                (progress["run"], *progress["base"], progress["train_checksum"])
            )
    return by_folder


def may_change(command, path):
    """Of what earlier commands wrote, this one's --output and the run that it goes on with."""
    if "--output" in command:
        named = Path(after("--output", command))
        return path.is_relative_to(named) and not CHECKPOINT_NAME.fullmatch(path.name)
    mine = CHECKPOINT_NAME.fullmatch(path.name) or path.name.startswith(
        ("config.", "metrics.", "train.", FILE_LIST)
    )
    return "--save-dir" in command and mine and path.parent == Path(after("--save-dir", command))


def after(flag, command):
    return command[command.index(flag) + 1]


@pytest.mark.parametrize("seed", range(3))
def test_no_command_costs_a_file_that_is_not_its_own(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in USERS_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    write_toy(Path("text"), 16, 4, 1)
    write_toy(Path("other"), 24, 4, 1, seed=1)
    Path("link").symlink_to("base/checkpoint_last.safetensors")
    users = contents(Path())
    rng, statuses = random.Random(seed), Counter()
    commands = [["train", "text", *TOY, "--save-dir", "base", "--max-update", 2]]
    for command in commands + [any_command(rng) for _ in range(40)]:
        before, held = contents(Path()), runs()
        with redirect_stderr(io.StringIO()) as log, redirect_stdout(io.StringIO()):
            status = main(list(map(str, command)))
        now, story = contents(Path()), f"{command}\n{log.getvalue()}"
        statuses[status] += 1
        assert status in (0, 2), story
        assert status == 0 or now == before, story
        assert users.items() <= now.items(), story
        changed = [path for path in before if now.get(path) != before[path]]
        assert all(may_change(command, path) for path in changed), story
        assert held.items() <= runs().items(), story
        assert not [path for path in now if path.name.startswith((".lock", ".pipetrain-part"))]
        if rng.random() < 0.03:
            shutil.rmtree("run", ignore_errors=True)
        if Path("sent").is_dir() and rng.random() < 0.1:
            users[Path("sent/README")] = b"mine"
            Path("sent/README").write_bytes(b"mine")
    assert min(statuses[0], statuses[2]) >= 5
