"""`pipetrain export`."""

import argparse
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.errors import UserError
from pipetrain.files import replacing, replacing_folder
from pipetrain.schema import SEARCH_KEYS, Config, DataConfig

if TYPE_CHECKING:
    from pipetrain.checkpoints.format import Checkpoint
    from pipetrain.data.tokenizers.interface import Tokenizer
    from pipetrain.interop.exports.model import Model

log = logging.getLogger(__name__)

FORMATS = ("huggingface", "ctranslate2", "fairseq", "peft")
QUANTIZATIONS = (
    *("int8", "int8_float32", "int8_float16", "int8_bfloat16"),
    *("int16", "float16", "bfloat16", "float32"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--format", required=True, choices=FORMATS, metavar="NAME", help=", ".join(FORMATS)
    )
    parser.add_argument(
        "--output", required=True, metavar="PATH", help="a new folder; for fairseq also FILE.pt"
    )
    parser.add_argument(
        "--quantization",
        choices=QUANTIZATIONS,
        metavar="TYPE",
        help=f"for ctranslate2: {', '.join(QUANTIZATIONS)}",
    )


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.inference.opening import model_files
    from pipetrain.interop.exports import ctranslate2, fairseq, huggingface, peft

    if args.quantization and args.format != "ctranslate2":
        raise UserError(f"--quantization is for --format ctranslate2, not for {args.format}.")
    model = _open(args.path, config, args.given)
    output, inputs = Path(args.output).expanduser(), model_files(args.path)
    if args.format == "fairseq" and output.suffix == ".pt":
        with replacing(output, inputs, fairseq.is_exported) as file:
            fairseq.write(model, file)
    else:
        with replacing_folder(output, inputs) as folder:
            match args.format:
                case "huggingface":
                    huggingface.write(model, folder)
                case "ctranslate2":
                    ctranslate2.write(model, folder, args.quantization)
                case "fairseq":
                    fairseq.write(model, folder / "model.pt")
                case "peft":
                    peft.write(model, folder, output.resolve())
    log.info(f"wrote {args.output}")
    _name_steps_left(model, args.format)


def _open(name: str, config: Config, given: Collection[str]) -> "Model":
    """With its own way of decoding, unless the user says otherwise."""
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer
    from pipetrain.inference.opening import open_model
    from pipetrain.interop.exports.model import Model

    checkpoint = open_model(name)
    stored, data = checkpoint.config, replace(config.data, add_tokens=None)
    if stored.model.factory:
        raise UserError(
            f"{name} was built by the function {stored.model.factory!r}, whose layers no other "
            "tool has. Its checkpoint is a safetensors file, with the weights under model/."
        )
    if not checkpoint.tokenizer and not (data.source_lang or data.target_lang):
        data.source_lang, data.target_lang = stored.data.source_lang, stored.data.target_lang
    tokenizer = _tokenizer(checkpoint, data, name)
    assert isinstance(tokenizer, SubwordTokenizer | PretrainedTokenizer)
    typed = {k: getattr(config.generation, k) for k in SEARCH_KEYS if f"generation.{k}" in given}
    config = replace(stored, generation=replace(stored.generation, **typed))
    return Model(config, tokenizer, checkpoint.weights)


def _tokenizer(checkpoint: "Checkpoint", data: DataConfig, name: str) -> "Tokenizer":
    from pipetrain.checkpoints.fit import check_dictionaries, check_direction
    from pipetrain.data.opening import read_tokenizer

    if own := checkpoint.tokenizer:
        if not own.is_multilingual:
            check_direction(own, data, name, "Leave the flags out.")
        langs = data.source_lang or own.source_lang, data.target_lang or own.target_lang
        return own.with_languages(*langs).with_flags(data)
    if not data.path:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data. "
            "Give DATA: the folder that has its dict.*.txt files."
        )
    tokenizer = read_tokenizer(data)
    check_dictionaries(checkpoint, tokenizer, name)
    return tokenizer


def _name_steps_left(model: "Model", kind: str) -> None:
    """What we do to a source, and the exported tokeniser cannot."""
    if prefix := model.tokenizer.source_prefix:
        log.warning(f"put {prefix!r} before each source that you give to the exported model")
    if not (segmenter := getattr(model.tokenizer, "segmenter", None)):
        return
    if segmenter.moses and kind != "fairseq":
        log.warning(
            "the exported model reads and writes text in Moses' tokens. Apply sacremoses' "
            "tokenize(line, aggressive_dash_splits=True) before it, and detokenize after it"
        )
    if segmenter.lowercase and kind in ("fairseq", "ctranslate2"):
        log.warning("the exported model reads lower case only")
