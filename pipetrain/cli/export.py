"""`pipetrain export`: writing a model for transformers, CTranslate2, fairseq or PEFT."""

import argparse
import logging
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.errors import UserError
from pipetrain.schema import Config, Tag, fields_with
from pipetrain.system.atomic_files import replace_file, replace_folder
from pipetrain.system.home import expand_home

if TYPE_CHECKING:
    from pipetrain.interop.exports.model import ExportModel

log = logging.getLogger(__name__)

FORMATS = ("huggingface", "ctranslate2", "fairseq", "peft")
FLOAT_TYPES = ("float16", "bfloat16", "float32")
QUANTIZATIONS = ("int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16", *FLOAT_TYPES)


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
        help=f"for ctranslate2: {', '.join(QUANTIZATIONS)}; for huggingface, the last three",
    )


def run(args: argparse.Namespace, config: Config) -> None:
    """Export the model in the chosen format, with an example script where one is needed."""
    from pipetrain.interop.exports import (
        ctranslate2,
        ctranslate2_generator,
        fairseq,
        huggingface,
        peft,
    )
    from pipetrain.interop.exports.preprocessing import (
        EXAMPLE,
        needs_example,
        reverse_note,
        write_example,
    )
    from pipetrain.loading.models import model_files

    _check_quantization(args.quantization, args.format)
    model = _open_for_export(args.path, config, args.given)
    output, inputs = expand_home(args.output), model_files(args.path)
    has_example, example = needs_example(model, args.format), output / EXAMPLE
    if args.format == "fairseq" and output.suffix == ".pt":
        example = output.with_name(f"{output.stem}_{EXAMPLE}")
        with replace_file(output, inputs, fairseq.is_exported) as file:
            fairseq.write(model, file)
            if has_example:
                write_example(model, args.format, file.parent, example.name)
    else:
        with replace_folder(output, inputs) as folder:
            match args.format:
                case "huggingface":
                    huggingface.write(model, folder, args.quantization)
                case "ctranslate2" if model.family.has_encoder:
                    ctranslate2.write(model, folder, args.quantization)
                case "ctranslate2":
                    ctranslate2_generator.write(model, folder, args.quantization)
                case "fairseq":
                    fairseq.write(model, folder / "model.pt")
                case "peft":
                    peft.write(model, folder, output)
            if has_example:
                write_example(model, args.format, folder)
    log.info(f"wrote {args.output}")
    if has_example:
        log.info(f"{example}.py shows how to give it text")
    if note := reverse_note(model):
        log.info(note)


def _check_quantization(quantization: str | None, kind: str) -> None:
    formats = ["ctranslate2", "huggingface"] if quantization in FLOAT_TYPES else ["ctranslate2"]
    if quantization and kind not in formats:
        raise UserError(
            f"--quantization {quantization} is for --format {' or '.join(formats)}, not for {kind}."
        )


def _open_for_export(name: str, config: Config, given: Collection[str]) -> "ExportModel":
    """Open the model with its stored search settings, overridden by those that the user gave."""
    from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer
    from pipetrain.inference.settings import decoding_config, given_use_ema, may_extend_length_limit
    from pipetrain.inference.tokenizing import resolve_tokenizer
    from pipetrain.interop.exports.model import ExportModel
    from pipetrain.loading.models import open_model
    from pipetrain.models.families import family_of

    checkpoint = open_model(name, data=config.data)
    stored, data = checkpoint.config, replace(config.data, add_tokens=None)
    if not family_of(stored.model).can_be_exported:
        factory = stored.model.origin.factory
        builder = f"the function {factory!r}" if factory else f"--arch {stored.model.arch}"
        raise UserError(
            f"{name} was built by {builder}, whose layers no other tool has. "
            "Its checkpoint is a safetensors file, with the weights under model/."
        )
    tokenizer = resolve_tokenizer(checkpoint, data, name)
    assert isinstance(tokenizer, SubwordTokenizer | PretrainedTokenizer | DecoderOnlyTokenizer)
    decoding = decoding_config(config, given, [stored], as_trained=True).generation
    search = replace(
        stored.generation, **{k: getattr(decoding, k) for k in fields_with(Tag.SEARCH)}
    )
    weights = checkpoint.weights_to_use(name, given_use_ema(config, given))
    if stored.model.is_quantized:
        log.info(
            f"the export has the weights from before --quantize {stored.model.quantize}, so it "
            "translates as pipetrain does with --quantize none"
        )
    extends_limit = may_extend_length_limit(decoding, given)
    return ExportModel(replace(stored, generation=search), tokenizer, weights, extends_limit)
