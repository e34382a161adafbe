"""The commands, and the keys that have an effect on each."""

import argparse
from dataclasses import dataclass

from pipetrain.cli.introductions import OVERVIEW, format_examples
from pipetrain.inference.settings import LINE_TRANSLATION_KEYS, TRANSLATION_KEYS
from pipetrain.schema import KEYS, Tag, keys_with
from pipetrain.schema.rules import FILTER_KEYS


@dataclass(frozen=True)
class Command:
    """A subcommand of pipetrain, with its help and the keys that it takes."""

    name: str
    summary: str
    usage: tuple[str, ...]
    keys: frozenset[str]
    decodes_as_trained: bool = True
    """The defaults of its `generation` keys are those that the model has stored."""

    @property
    def trains(self) -> bool:
        """Return whether the command takes the settings of a training run, with their defaults."""
        return "optimization.optimizer" in self.keys


_TRAINING = frozenset(KEYS) - keys_with(Tag.SAMPLING) - FILTER_KEYS - {"generation.nbest"}
_BAR = {"common.log_format"}

COMMANDS = {
    command.name: command
    for command in [
        Command(
            "train",
            "train a model split into pipeline stages, or resume a run",
            ("[DATA] [--config NAME|FILE] [FLAG ...] [key=value ...]",),
            _TRAINING,
            decodes_as_trained=False,
        ),
        Command(
            "evaluate",
            "score a model's translations, and compare it with another",
            (
                "[DATA] --path MODEL [--split test] [--json] [FLAG ...]",
                "--path MODEL --input FILE --reference FILE [FLAG ...]",
            ),
            LINE_TRANSLATION_KEYS
            | _BAR
            | keys_with(Tag.BLEU | Tag.METRICS)
            | {"data.truncate_source"},
        ),
        Command(
            "translate",
            "translate text, one line out for each line in",
            ("[DATA] --path MODEL [--input FILE] [FLAG ...]",),
            LINE_TRANSLATION_KEYS | _BAR | {"generation.nbest"},
        ),
        Command(
            "score",
            "give the log-probability of each given translation",
            ("[DATA] --path MODEL --input FILE [FLAG ...]",),
            keys_with(Tag.TEXT | Tag.INFERENCE) | _BAR,
        ),
        Command(
            "generate",
            "translate a split, with fairseq-generate's flags and output",
            ("DATA --path MODEL [--gen-subset test] [FLAG ...]",),
            TRANSLATION_KEYS
            | _BAR
            | keys_with(Tag.BLEU | Tag.MAX_POSITIONS)
            | {"generation.nbest"},
            decodes_as_trained=False,
        ),
        Command(
            "prepare",
            "tokenise and binarise a known corpus or your own text",
            (
                "multi30k|iwslt14 --destdir DIR [--from ARCHIVE]",
                "-s LANG -t LANG --trainpref P --destdir DIR [FLAG ...]",
            ),
            keys_with(Tag.TEXT | Tag.PREPARE),
        ),
        Command(
            "plan",
            "predict a run's time, memory and disk, and find the best split",
            (
                "[DATA] [the flags of train] [--json] [--plot FILE]",
                "--path MODEL [the flags of translate] [--json]",
            ),
            _TRAINING,
            decodes_as_trained=False,
        ),
        Command(
            "report",
            "show what a run did or a model is, or several side by side",
            ("RUN_OR_MODEL ... [--json] [--html FILE]",),
            frozenset(),
        ),
        Command(
            "average",
            "average the weights of several checkpoints",
            ("CHECKPOINT ... --output FILE",),
            frozenset(),
        ),
        Command(
            "export",
            "write a model for transformers, CTranslate2, fairseq or PEFT",
            ("[DATA] --path MODEL --format NAME --output PATH",),
            keys_with(Tag.TEXT | Tag.SEARCH)
            | {"data.path", "data.source_prefix", "data.prompt", "data.lang_codes"}
            | {"generation.use_ema"},
        ),
    ]
}


def overview_help() -> str:
    """Return the text of `pipetrain --help`."""
    listing = "\n".join(f"  {name:<11}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: pipetrain COMMAND [ARGUMENT ...]\n"
        "       pipetrain --version\n"
        "       pipetrain --completion bash|zsh|tcsh\n\n"
        "Train translation transformers split into pipeline stages, with fairseq's flags.\n\n"
        f"{format_examples(OVERVIEW)}\n\n"
        f"Commands:\n{listing}\n\n"
        "`pipetrain COMMAND --help` has a command's examples and flags."
    )


def add_model_argument(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Add --path to a command. With `several`, the help also offers an ensemble."""
    meaning = (
        "a run's folder, a checkpoint, a fairseq .pt, a Hugging Face folder or hf://OWNER/NAME"
    )
    if several:
        meaning += "; A:B for an ensemble"
    parser.add_argument("--path", required=True, metavar="MODEL", help=meaning)
