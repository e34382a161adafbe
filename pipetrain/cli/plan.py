"""`pipetrain plan`, which predicts a run's speed, memory, time and disk, or decoding's memory."""

import argparse
import json
import logging
import shutil
from dataclasses import replace

from pipetrain.errors import UserError
from pipetrain.inference.settings import LINE_TRANSLATION_KEYS
from pipetrain.schema import KEYS, Config, with_settings
from pipetrain.schema.rules import complete_config
from pipetrain.system.home import expand_home

log = logging.getLogger(__name__)

_SENTENCE_LENGTH = 32
_DECODING_KEYS = LINE_TRANSLATION_KEYS - {"data.path", "pipeline.share_devices"} | {
    "pipeline.memory_cap"
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--path",
        metavar="MODEL",
        help="predict instead the GPU memory of translating with this model, from its config",
    )
    parser.add_argument(
        "--sentence-length",
        type=int,
        metavar="N",
        help=f"without DATA: the tokens of each source and target ({_SENTENCE_LENGTH})",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the timeline as a .png, .svg or .pdf; needs matplotlib"
    )


def run(args: argparse.Namespace, config: Config) -> int:
    """Predict the split's speed and memory, from DATA or else from shapes, and print it."""
    if args.path is not None:
        return _plan_decoding(args, config)

    from pipetrain.cli.plan_picture import check_target, draw

    picture = None if args.plot is None else expand_home(args.plot)
    if picture:
        check_target(picture)

    from pipetrain.cli.plan_text import advice, as_json, as_text
    from pipetrain.cli.plan_totals import disk_warning
    from pipetrain.loading.models import model_files
    from pipetrain.system.atomic_files import replace_file
    from pipetrain.training.dry_run import forecast_from_profile, forecast_from_shapes

    length, has_data = args.sentence_length, config.data.path or config.data.corpora
    if length is not None and (has_data or length < 1):
        raise UserError(
            "--sentence-length takes a number above 0, and stands in the place of DATA."
        )
    if has_data:
        if args.settings.problem:
            raise args.settings.problem
        args.settings.announce()
        forecast = forecast_from_profile(config, args.given, args.settings.as_fairseq)
    else:
        replace(args.settings, problem=None).announce()
        forecast = forecast_from_shapes(config, args.given, length or _SENTENCE_LENGTH)
    try:
        forecast.check_memory()
    except UserError as error:
        # A split that was asked for is still worth seeing; `train` would try it, too.
        if config.pipeline.memory_cap or not isinstance(config.pipeline.balance, list):
            raise
        log.warning(error)
    if warning := disk_warning(forecast):
        log.warning(warning)
    if picture:
        named = filter(None, [args.config, config.checkpoint.finetune_from_model])
        with replace_file(picture, [file for name in named for file in model_files(name)]) as file:
            draw(forecast, file, picture.suffix)
    if args.json:
        log.info("\n".join([forecast.assumption, *advice(forecast, _width())]))
        print(json.dumps(as_json(forecast)))
    else:
        print(as_text(forecast, _width()))
    return 0


def _width() -> int:
    """Return the terminal's columns, or the fewest in which the tables are still readable."""
    return max(60, shutil.get_terminal_size().columns)


def _plan_decoding(args: argparse.Namespace, config: Config) -> int:
    """Predict the memory that `translate` needs with these flags, and print it."""
    from pipetrain.cli.plan_text import decoding_as_json, decoding_as_text
    from pipetrain.inference.forecast import forecast_decoding

    # A config file may hold a whole run's settings, as it may for `translate`.
    others = [] if args.config else sorted(args.given - _DECODING_KEYS)
    flags = ["DATA" if key == "data.path" else (*KEYS[key].flags, key)[0] for key in others]
    if args.plot is not None:
        flags.append("--plot")
    if flags:
        raise UserError(
            f"plan --path is about decoding, which has no use for {', '.join(flags)}. To plan "
            "training from that model, write --finetune-from-model in the place of --path."
        )
    if (length := args.sentence_length) is not None and length < 1:
        raise UserError("--sentence-length takes a number above 0.")
    given = args.given & _DECODING_KEYS
    config = with_settings(Config(), {key: KEYS[key].get(config) for key in given})  # No recipe.
    complete_config(config)
    forecast = forecast_decoding(args.path, config, given, length or _SENTENCE_LENGTH)
    forecast.check_memory()
    if args.json:
        print(json.dumps(decoding_as_json(forecast)))
    else:
        print(decoding_as_text(forecast, _width()))
    return 0
