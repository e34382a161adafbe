"""The commands, and the keys that have an effect on each."""

import argparse
from dataclasses import dataclass

from pipetrain.schema import KEYS, SEARCH_KEYS


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    usage: tuple[str, ...]
    keys: frozenset[str]


def _keys(*names: str) -> frozenset[str]:
    return frozenset(key.name for key in KEYS.values() if key.name in names or key.section in names)


_TEXT = _keys(
    "data.source_lang", "data.target_lang", "data.bpe", "data.bpe_codes", "data.tokenizer"
)
_PREPARING = _TEXT | _keys("data.archive", "data.vocab_size", "data.joined_dictionary")
_DECODING = _TEXT | _keys(
    *("pipeline.balance", "pipeline.devices", "pipeline.share_devices"),
    *("pipeline.backend", "pipeline.data_parallel", "pipeline.timeout"),
    *("common.cpu", "common.bf16", "common.fp16", "common.tf32"),
    *("data.source_prefix", "data.lang_codes"),
    *("data.path", "data.max_tokens", "data.batch_size", "model.factory", "generation"),
)

COMMANDS = {
    command.name: command
    for command in [
        Command(
            "train",
            "train a model split into pipeline stages, or resume a run",
            ("[DATA] [--config NAME|FILE] [FLAG ...] [key=value ...]",),
            frozenset(KEYS),
        ),
        Command(
            "evaluate",
            "report a model's loss, BLEU and chrF on one split",
            ("[DATA] --path MODEL [--split test] [--json] [FLAG ...]",),
            _DECODING | {"data.truncate_source"},
        ),
        Command(
            "translate",
            "translate text, one line out for each line in",
            ("[DATA] --path MODEL [--input FILE] [--output FILE] [FLAG ...]",),
            _DECODING - {"generation.sacrebleu_tokenizer"},
        ),
        Command(
            "prepare",
            "tokenise and binarise a known corpus or your own text",
            (
                "multi30k|iwslt14 --destdir DIR [--from ARCHIVE_OR_FOLDER]",
                "-s LANG -t LANG --trainpref P --validpref P [--testpref P] --destdir DIR",
            ),
            _PREPARING,
        ),
        Command(
            "plan",
            "predict the speed and memory of a split, or find the best one",
            ("[DATA] [the flags of train] [--json] [--plot FILE]",),
            frozenset(KEYS),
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
            ("[DATA] --path MODEL --format huggingface|ctranslate2|fairseq|peft --output PATH",),
            _TEXT
            | _keys("data.path", "data.source_prefix", "data.lang_codes")
            | _keys(*(f"generation.{key}" for key in SEARCH_KEYS)),
        ),
    ]
}


def overview() -> str:
    listing = "\n".join(f"  {name:<11}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: pipetrain COMMAND [ARGUMENT ...]\n"
        "       pipetrain --version\n\n"
        "Train translation transformers split into pipeline stages, with fairseq's flags.\n\n"
        f"commands:\n{listing}\n\n"
        "`pipetrain COMMAND --help` lists a command's flags.\n"
        "A first run, without network or GPU: pipetrain train --config demo.yaml"
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    meaning = (
        "a run's folder, a checkpoint, a fairseq .pt, a Hugging Face folder or hf://OWNER/NAME"
    )
    parser.add_argument("--path", required=True, metavar="MODEL", help=meaning)
