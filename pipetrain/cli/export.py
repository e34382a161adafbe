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
    from pipetrain.checkpoints.format import Checkpoint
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
    """Export the model in the chosen format, with its card and an example script."""
    from pipetrain.inference.settings import given_use_ema
    from pipetrain.interop.exports import (
        ctranslate2,
        ctranslate2_generator,
        fairseq,
        huggingface,
        peft,
    )
    from pipetrain.interop.exports.card.facts import ExportFacts
    from pipetrain.interop.exports.card.writing import is_unchanged_card, write_card
    from pipetrain.interop.exports.preprocessing import (
        EXAMPLE,
        needs_example,
        reverse_note,
        write_example,
    )
    from pipetrain.interop.huggingface.card import CARD
    from pipetrain.loading.lineage import find_lineage
    from pipetrain.loading.models import model_files, open_model, resolve_checkpoint

    _check_quantization(args.quantization, args.format)
    path = resolve_checkpoint(args.path)
    checkpoint = open_model(path, data=config.data)
    model = _prepare_for_export(checkpoint, args.path, config, args.given)
    use_ema = given_use_ema(config, args.given)
    if use_ema is None:
        use_ema = checkpoint.config.generation.use_ema
    lineage = find_lineage(path, checkpoint)
    facts = ExportFacts(model, checkpoint, lineage, args.format, args.quantization, use_ema)
    output, inputs = expand_home(args.output), model_files(args.path)
    has_example, example = needs_example(model, args.format), output / EXAMPLE
    if args.format == "fairseq" and output.suffix == ".pt":
        example = output.with_name(f"{output.stem}_{EXAMPLE}")
        card = output.with_name(f"{output.stem}_{CARD}")  # The folder is the user's.
        with (
            replace_file(card, inputs, is_unchanged_card) as new_card,
            replace_file(output, inputs, fairseq.is_exported) as file,
        ):
            fairseq.write(model, file)
            write_card(facts, new_card, output.name, example.name)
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
                    fairseq.write(model, folder / fairseq.MODEL_FILE)
                case "peft":
                    peft.write(model, folder, output)
            if has_example:
                write_example(model, args.format, folder)
            write_card(facts, folder / CARD)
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


def _prepare_for_export(
    checkpoint: "Checkpoint", name: str, config: Config, given: Collection[str]
) -> "ExportModel":
    """Return the model with its stored search settings, overridden by those that the user gave."""
    from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
    from pipetrain.data.tokenizers.subwords import SubwordTokenizer
    from pipetrain.inference.settings import decoding_config, given_use_ema, may_extend_length_limit
    from pipetrain.inference.tokenizing import resolve_tokenizer
    from pipetrain.interop.exports.model import ExportModel
    from pipetrain.models.families import family_of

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
