import importlib
import logging
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from pipetrain.cli import fairseq_flags
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import FLAGS, parse_arguments
from pipetrain.errors import UserError

RECIPES = Path(__file__).parents[2] / "recipes"

IWSLT = """
    --share-decoder-input-output-embed --optimizer adam --adam-betas '(0.9, 0.98)' --clip-norm 0.0
    --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --dropout 0.3 --weight-decay 0.0001
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 4096 --eval-bleu
    --eval-bleu-args '{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}' --eval-bleu-detok moses
    --eval-bleu-remove-bpe --eval-bleu-print-samples --best-checkpoint-metric bleu
    --maximize-best-checkpoint-metric
"""
PIPELINE = """
    --arch transformer_iwslt_de_en_pipeline_parallel --pipeline-model-parallel
    --pipeline-balance '[1,3,5,3,3,1]' --pipeline-devices '[0,1,0,2,3,0]' --pipeline-chunks 16
    --distributed-world-size 1 --distributed-no-spawn --disable-validation --max-epoch 1
"""
WMT = """
    --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam
    --adam-betas '(0.9, 0.98)' --clip-norm 0.0 --lr 0.0005 --lr-scheduler inverse_sqrt
    --warmup-updates 4000 --warmup-init-lr 1e-07 --dropout 0.3 --weight-decay 0.0
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 3584 --fp16
"""


def read(line, command="train"):
    return parse_arguments(COMMANDS[command], lambda parser: None, shlex.split(line))[1]


def test_the_reference_command(caplog):
    with caplog.at_level(logging.INFO, "pipetrain"):
        config = read("ru_en_bin/" + IWSLT + PIPELINE)
    pipeline, generation = config.pipeline, config.generation
    assert config.data.path == "ru_en_bin/"
    assert (pipeline.balance, pipeline.devices) == ([1, 3, 5, 3, 3, 1], list("010230"))
    assert (pipeline.chunks, pipeline.data_parallel) == (16, 1)
    assert (generation.beam, generation.max_len_a, generation.max_len_b) == (5, 1.2, 10)
    assert (generation.remove_bpe, generation.detok) == ("@@ ", "moses")
    assert caplog.messages == [
        "flags that make no difference here: --distributed-no-spawn --pipeline-model-parallel"
    ]


def test_the_packaged_iwslt_config_is_fairseqs_recipe():
    typed, packaged = read("--arch transformer_iwslt_de_en" + IWSLT), read("--config iwslt.yaml")
    for section in ("pipeline", "model", "optimization", "generation"):
        assert getattr(typed, section) == getattr(packaged, section)
    assert typed.data.max_tokens == packaged.data.max_tokens


def test_the_wmt_recipe():
    config = read("data-bin/wmt16" + WMT + "--update-freq 16")
    assert (config.model.decoder_embed_dim, config.data.joined_dictionary) == (1024, True)
    assert (config.optimization.update_freq, config.optimization.warmup_init_lr) == ([16], 1e-7)


HALVES = """--pipeline-encoder-balance [1,7] --pipeline-decoder-balance [8]
    --pipeline-encoder-devices [0,1] --pipeline-decoder-devices [0]"""
SPLIT = "--pipeline-devices 0,1,0"


@pytest.mark.parametrize(
    ("fairseq", "ours"),
    [
        (HALVES, f"--pipeline-balance 1,7,8 {SPLIT}"),
        (f"{HALVES} --pipeline-balance 4,4,8", f"--pipeline-balance 4,4,8 {SPLIT}"),
        ("--distributed-world-size 4", "--data-parallel 4"),
        (f"{SPLIT} --pipeline-model-parallel --distributed-world-size 1", SPLIT),
        (
            f"{SPLIT} --pipeline-model-parallel --distributed-world-size 4",
            f"{SPLIT} --data-parallel 2",
        ),
        (
            f"{SPLIT} --pipeline-model-parallel --distributed-world-size 4 --distributed-no-spawn",
            f"{SPLIT} --data-parallel 4",
        ),
        ("""--eval-bleu-args '{"lenpen": 0.6, "sampling": false, "nbest": 1}'""", "--lenpen 0.6"),
        ("""--eval-bleu-detok-args '{"target_lang": "de"}'""", ""),
        ("--eval-tokenized-bleu", "--sacrebleu-tokenizer none"),
        ("--unnormalized", "--lenpen 0"),
        ("--scoring bleu", "--sacrebleu-tokenizer none"),
        ("--amp --amp-init-scale 4", "--fp16 --fp16-init-scale 4"),
        ("--memory-efficient-bf16", "--bf16"),
        ("--checkpoint-activations", "--pipeline-checkpoint always"),
        ("--continue-once a.pt", "--restore-file a.pt"),
        ("--restore-file checkpoint_last.pt", ""),
        ("--no-progress-bar", "--log-format simple"),
        ("--no-progress-bar --log-format json", "--log-format json"),
        ("--heartbeat-timeout 30", "--pipeline-timeout 30"),
        ("--heartbeat-timeout -1 --encoder-layerdrop 0.0 --decoder-output-dim 128", ""),
        ("--config multi30k --criterion cross_entropy", "--config multi30k --label-smoothing 0"),
    ],
)
def test_translations(fairseq, ours):
    assert read(fairseq) == read(ours)


def test_generate_and_interactive_flags(caplog):
    usual = "--batch-size 128 --beam 4 --lenpen 0.6 --remove-bpe text"
    with caplog.at_level(logging.INFO, "pipetrain"):
        config = read(f"{usual} --task translation --temperature 1 --quiet --nbest 1", "evaluate")
    assert config == read(usual, "evaluate")
    assert caplog.messages == ["flags that make no difference here: --nbest --quiet"]
    assert read(f"{usual} --buffer-size 64 --distributed-world-size 2", "translate") == config
    training = "--wandb-project p --upsample-primary 16 --keep-best-checkpoints 3 --valid-subset a"
    assert read(f"{usual} {training}", "generate") == config


def test_idle_flags_change_nothing():
    accepted = fairseq_flags.IDLE | fairseq_flags.ONE_WAY
    typed = [
        flag if values is None else f"{flag} {(values or ['1'])[0]}"
        for flag, values in accepted.items()
    ]
    assert read(" ".join(typed)) == read("")


@pytest.mark.parametrize(
    ("line", "reason", "flags"),
    [
        ("--beta1 0.9 --clip-threshold 1", "--optimizer muon", "--beta1 --clip-threshold"),
        ("--config iwslt --optimizer adafactor", "--optimizer adafactor", "--adam-betas"),
        (
            "--lr-scheduler inverse_sqrt optimization.power=2",
            "--lr-scheduler inverse_sqrt",
            "--power",
        ),
        ("--optimizer adafactor --relative-step --lr 1e-3", "--relative-step", "--lr"),
        (
            "--config multi30k_tiny_best.yaml --max-epoch 16",
            "--rdrop-start-epoch 17 after the last epoch, 16",
            "--rdrop-alpha",
        ),
    ],
)
def test_flags_of_another_optimiser_or_schedule_are_named(line, reason, flags, caplog):
    with caplog.at_level(logging.WARNING, "pipetrain"):
        read(line)
    assert caplog.messages == [f"with {reason}, these have no effect: {flags}"]


def test_no_flag_is_in_two_tables():
    tables = [FLAGS, fairseq_flags.TRANSLATED, fairseq_flags.IDLE, fairseq_flags.ONE_WAY]
    flags = [flag for table in [*tables, fairseq_flags.REFUSED] for flag in table]
    assert len(flags) == len(set(flags))


def test_what_would_change_results_is_refused_by_name():
    for flag in [*fairseq_flags.REFUSED, *fairseq_flags.ONE_WAY]:
        with pytest.raises(UserError, match=f"{flag} (7 )?is not implemented"):
            read(f"{flag} 7")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--optimizer nag", "--optimizer is 'nag', but must be adam, adafactor or muon"),
        ("--arch fconv_wmt_en_de", "--arch fconv_wmt_en_de is not implemented"),
        ("--lr-scheduler tri_stage", "--lr-scheduler is 'tri_stage', but"),
        ("--lr-scheduler polynomial_decay --max-epoch 0", "needs an end"),
        ("--lr-scheduler reduce_lr_on_plateau --disable-validation", "follows the validation"),
        ("--lr-scheduler reduce_lr_on_plateau --lr-shrink 1", "must be below 1"),
        ("--optimizer adafactor --warmup-init", "warm-up of Adafactor's --relative-step"),
        ("--optimizer adafactor --relative-step --lr-scheduler inverse_sqrt", "both set the rate"),
        ("--optimizer adafactor --adafactor-eps 1e-30", "must be two numbers"),
        ("--optimizer adafactor --decay-rate 0.8", "Did you mean -0.8"),
        ("--optimizer adafactor --beta1 1", "must be below 1"),
        ("--lr 0.1,0.05", "--lr is"),
        ("--remove-bpe wordpiece", "--remove-bpe is 'wordpiece'"),
        ("--ddp-backend slowmo", "--ddp-backend slowmo is not implemented"),
        ("--criterion cross_entropy --label-smoothing 0.1", "Keep one"),
        ("--decoder-output-dim 256", "--decoder-output-dim 256 is not implemented"),
        ("--pipeline-encoder-balance 8", "go together"),
        (f"{SPLIT} --pipeline-model-parallel --distributed-world-size 3", "multiple of the 2"),
        ("--eval-bleu-args {beam:5}", "must be a JSON object"),
        ("""--eval-bleu-args '{"baem": 5}'""", "Did you mean beam"),
        ("""--eval-bleu-args '{"beam": 0}'""", "beam in --eval-bleu-args is 0"),
        ("""--eval-bleu-args '{"beam": 4}' --beam 5""", "Keep one"),
        ("""--eval-bleu-args '{"sampling": true}'""", "sampling in --eval-bleu-args is not"),
        ("""--eval-bleu-detok-args '{"moses_no_escape": true}'""", "not implemented"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(UserError, match=words):
        read(line)


@pytest.mark.parametrize("script", ["iwslt14", "multi30k", "multi30k_tiny", "ru_en_pipeline"])
def test_each_command_of_a_recipe_is_accepted(script, tmp_path):
    recipe = RECIPES / f"{script}.sh"
    for program, body in [("pipetrain", 'printf "%s\\t" "$@"; echo'), ("grep", "")]:
        (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / program).chmod(0o755)
    done = subprocess.run(
        [recipe, *(["my text"] if "${1:?" in recipe.read_text() else []), "--seed", "7"],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    runs = []
    for line in done.stdout.splitlines():
        name, *argv = line.split("\t")[:-1]
        module = importlib.import_module(f"pipetrain.cli.{name}")
        args, config = parse_arguments(COMMANDS[name], module.add_arguments, argv)
        if name == "train":
            runs.append(config)
        if name == "evaluate":
            assert config.data.path == runs[-1].data.path
            assert Path(args.path).is_relative_to(runs[-1].checkpoint.save_dir)
    assert {config.common.seed for config in runs} == {7}
