"""`pipetrain report`, which shows what a run did or a model is."""

import argparse
import json

from pipetrain.schema import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="RUN_OR_MODEL",
        help="a run's folder, a checkpoint, a fairseq .pt, a Hugging Face folder or "
        "hf://OWNER/NAME",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.loading.models import open_model

    for name in args.models:
        updates = open_model(name, with_weights=False).progress.num_updates
        row = {"name": name, "updates": updates}
        print(json.dumps(row) if args.json else f"{name}: {updates} updates")
