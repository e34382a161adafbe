import importlib
import shlex
from pathlib import Path

import pytest

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import FLAGS, parse_arguments
from pipetrain.errors import UserError
from pipetrain.schema import KEYS
from tests.command import in_process


def own_flags(parser):
    parser.add_argument("--path")
    parser.add_argument("--json", action="store_true")


def read(line, command="train"):
    return parse_arguments(COMMANDS[command], own_flags, shlex.split(line))


def value(line, name, command="train"):
    return getattr(getattr(read(line, command)[1], KEYS[name].section), KEYS[name].field)


@pytest.mark.parametrize(
    "typed", ["[1,3,5]", "[1, 3, 5]", "(1,3,5,)", "1,3,5", "1 3 5", "'[1,3,5]'"]
)
def test_lists_as_people_type_them(typed):
    for form in ("--pipeline-balance ", "--pipeline-balance=", "pipeline.balance="):
        assert value(form + shlex.quote(typed), "pipeline.balance") == [1, 3, 5]


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("--pipeline-balance auto", "pipeline.balance", "auto"),
        ("--pipeline-balance 16", "pipeline.balance", [16]),
        ("--pipeline-chunks auto", "pipeline.chunks", "auto"),
        ("--pipeline-chunks=4", "pipeline.chunks", 4),
        (
            "--pipeline-devices \"[0, 'cpu:1', w1/cuda:0]\"",
            "pipeline.devices",
            ["0", "cpu:1", "w1/cuda:0"],
        ),
        ("--lr=5e-3", "optimization.lr", 5e-3),
        ("--lr [5e-3]", "optimization.lr", 5e-3),
        ("--lr 1 --learning-rate 2", "optimization.lr", 2.0),
        ("optimization.lr=1 --lr 2", "optimization.lr", 1.0),
        ("++optimization.lr=1", "optimization.lr", 1.0),
        ("--max-update 1e5", "optimization.max_update", 100_000),
        ("--lenpen -1e-1", "generation.lenpen", -0.1),
        ("--cpu", "common.cpu", True),
        ("--cpu=false", "common.cpu", False),
        ("--cpu common.cpu=False", "common.cpu", False),
        ("--batch-size 8 data.batch_size=null", "data.batch_size", None),
        ("--bpe none", "data.bpe", "none"),
        ("--bpe None", "data.bpe", "none"),
        ("-s no", "data.source_lang", "no"),
        ("data.source_lang=no", "data.source_lang", "no"),
        ("--save-dir 1e3", "checkpoint.save_dir", "1e3"),
        ("--save-dir model.dropout=0", "checkpoint.save_dir", "model.dropout=0"),
        ("'checkpoint.save_dir=é,=( ${x}'", "checkpoint.save_dir", "é,=( ${x}"),
        ("'checkpoint.save_dir=\"a b\"'", "checkpoint.save_dir", "a b"),
        ("--save-dir=~/run", "checkpoint.save_dir", f"{Path.home()}/run"),
        ("'usér 数据,a=b/'", "data.path", "usér 数据,a=b/"),
        ("-- -odd", "data.path", "./-odd"),
        ("--remove-bpe", "generation.remove_bpe", "@@ "),
        ("--remove-bpe subword_nmt", "generation.remove_bpe", "@@ "),
        ("--remove-bpe sentencepiece", "generation.remove_bpe", "sentencepiece"),
        ("--remove-bpe none", "generation.remove_bpe", None),
        ("--remove-bpe text", "data.path", "text"),
        ("--remove-bpe generation.beam=2", "generation.beam", 2),
        ("model=transformer_tiny", "model.encoder_layers", 2),
    ],
)
def test_values(line, name, expected):
    found = value(line, name)
    assert (found, type(found)) == (expected, type(expected))


def test_arguments_come_in_any_order_and_given_names_them():
    parts = ["text", "--path a.b=c", "--json", "generation.beam=2", "--remove-bpe", "--cpu"]
    for shift in range(len(parts)):
        args, config = read(" ".join(parts[shift:] + parts[:shift]), "evaluate")
        assert (args.path, args.json, config.data.path) == ("a.b=c", True, "text")
        assert args.given == {"data.path", "generation.beam", "generation.remove_bpe", "common.cpu"}


def test_a_folder_named_like_an_override_is_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lang=de").mkdir()
    assert value("lang=de", "data.path") == "lang=de"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--pipline-balance 1", "no flag --pipline-balance. Did you mean --pipeline-balance"),
        ("--max_tokens=1", "Did you mean --max-tokens\\?"),
        ("--share-all", "Did you mean --share-all-embeddings"),
        ("-lr 1", "Did you mean --lr"),
        ("--num-wokers 1", "Did you mean --num-workers"),
        ("lr=1", "Did you mean optimization.lr"),
        ("optimization.lr=", "optimization.lr is empty"),
        ("model=transformer_tyni", "Did you mean model/transformer_tiny"),
        ("--arch transformer_iwslt", "Did you mean transformer_iwslt_de_en"),
        ("--lr", "--lr needs a value"),
        ("--save-dir --cpu", "--save-dir needs a value, but --cpu follows"),
        ("--save-dir ''", "--save-dir is empty"),
        ("''", "DATA is empty"),
        ("one two", "did not expect 'two' beside DATA 'one'"),
        ("--lr nan", "--lr is nan, but must be a number"),
        ("--lr inf", "must be a number"),
        ("--lr 0,001", "must be a number"),
        ("--lr -1", "at least 0"),
        ("--dropout 1.5", "from 0 to 0.99"),
        ("--max-tokens 4k", "'4k', but must be a whole number"),
        ("--max-tokens 1.5", "must be a whole number"),
        ("--beam 1001", "from 1 to 1000"),
        (
            "--pipeline-chunks 0",
            "--pipeline-chunks is 0, but must be a whole number from 1 to 4096",
        ),
        ("--pipeline-balance 8,0,8", "of at least 1"),
        ("--pipeline-balance 8,,8", "a list of whole numbers"),
        ("--pipeline-balance [8, 8]", "in quotes"),
        ("--pipeline-devices []", "is empty"),
        ("--pipeline-schedule gpip", "Did you mean gpipe"),
        ("--adam-betas 0.9,1", "two numbers below 1"),
        ("--fp16 --bf16", "both on"),
        ("--model-factory a:b --pipeline-schedule zero_bubble", "cannot. Use 1f1b"),
        ("--encoder-attention-heads 7", "128 is not a multiple of --encoder-attention-heads 7"),
        ("--decoder-embed-dim 9 --decoder-attention-heads 3", "must be even"),
        ("--share-all-embeddings --decoder-embed-dim 256", "is 128 and --decoder-embed-dim is 256"),
        ("--best-checkpoint-metric bleu --eval-bleu=false", "Add --eval-bleu"),
        ("--lr-scheduler cosine --max-update 0", "needs an end"),
        ("--lr-scheduler cosine --max-update 9 --min-lr 1", "not below --lr"),
        ("--lr-scheduler inverse_sqrt --warmup-updates 0", "rate 0"),
        ("--finetune-from-model a --restore-file b", "cannot go with --restore-file"),
        ("--finetune-from-model a --reset-meters", "cannot go with --reset-meters"),
        ("--bpe none --bpe-codes codes", "needs --bpe subword_nmt"),
        ("--from copy", "Add --corpus"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(UserError, match=words):
        read(line)


@pytest.mark.parametrize("line", ["--lr 1", "optimization.lr=1", "--vocab-size 99"])
def test_a_setting_without_effect_on_the_command_is_refused(line):
    with pytest.raises(UserError, match=r"is for train, .*not for translate"):
        read(line, "translate")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_the_commands_settings_and_no_others(name, capsys):
    module = importlib.import_module(f"pipetrain.cli.{name}")
    with pytest.raises(SystemExit):
        parse_arguments(COMMANDS[name], module.add_arguments, ["--help"])
    lines = capsys.readouterr().out.splitlines()
    headings = [line.strip().split("  ")[0] for line in lines if line.startswith("  -")]
    # These are the commands' own flags, and not the settings of the same names.
    own = {"evaluate": ("--split ", "--split,"), "prepare": ("--seed", "--cpu", "--model-factory")}
    headings = [line for line in headings if not line.startswith(own.get(name, "?"))]
    shown = [word for word in " ".join(headings).replace(",", "").split() if word in FLAGS]
    taken = [flag for flag, key in FLAGS.items() if key.name in COMMANDS[name].keys]
    assert sorted(shown) == sorted(taken)


@pytest.mark.parametrize(
    "flag", ["--input", "--max-lr", "--lora-dropout", "--min-tokens", "--char-input"]
)
def test_a_far_or_unusable_flag_is_not_suggested(flag):
    for command in ("train", "translate"):
        with pytest.raises(UserError, match=f"no flag {flag}. See"):
            read(flag, command)


def test_all_refused_flags_are_listed_at_once():
    log = in_process("translate", "--tpu", "--bem", 2, "--lr", 1, "--beam", 0, status=2).stderr
    assert all(text in log for text in ("--tpu is not", "mean --beam", "--lr is for", "--beam is"))


def test_fairseqs_tokeniser_that_does_nothing_is_accepted():
    assert value("--tokenizer space", "data.tokenizer") is None


@pytest.mark.parametrize(
    "twice",
    [
        "--lr 1 --learning-rate 2",
        "--config iwslt --config demo",
        "--num-workers 1 --num-workers 2",
        "common.seed=1 common.seed=2",
    ],
)
def test_a_value_that_is_outdone_is_pointed_out(twice):
    assert "only the last counts" in in_process("train", *twice.split(), "--print-config").stderr


def test_a_script_with_windows_line_ends_is_named():
    for last in (["--fp16\r"], ["--save-dir", "run\r"], ["\r"]):
        assert "CRLF" in in_process("train", "data", *last, status=2).stderr
