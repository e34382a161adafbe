"""`pipetrain average`, which writes the mean of several checkpoints."""

import argparse
import logging
from pathlib import Path

from pipetrain.errors import UserError
from pipetrain.schema import Config
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="pipetrain's, fairseq's or Hugging Face's",
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the checkpoint to write")


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.checkpoints.average import average, is_average
    from pipetrain.checkpoints.format import write_into
    from pipetrain.loading.models import model_files, open_model, resolve_checkpoint
    from pipetrain.system.atomic_files import replace_file

    output, names = expand_home(args.output), args.checkpoints
    inputs = [file for name in names for file in model_files(name)]
    with replace_file(output, inputs, ours=is_average) as file:
        if output.suffix.lower() in _TORCH_SUFFIXES:
            raise UserError(
                f"the mean is a safetensors file, which {output.name} would hide. Name it "
                f"{output.stem}.safetensors; pipetrain export writes fairseq's format."
            )
        paths = [resolve_checkpoint(name) for name in names]
        if len(names) == 1 and expand_home(names[0]).is_dir():
            raise UserError(
                f"a folder stands for one checkpoint, here {paths[0]}. Name those to average, "
                f"such as {Path(names[0], 'checkpoint[0-9]*.safetensors')}"
            )
        write_into(file, average([(name, open_model(name)) for name in paths]))
    log.info(f"wrote the mean of {len(names)} checkpoint(s) to {args.output}")
