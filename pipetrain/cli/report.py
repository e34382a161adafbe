"""`pipetrain report`, which shows what a run did or a model is, or several side by side."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pipetrain.errors import UserError
from pipetrain.schema import Config
from pipetrain.system.atomic_files import replace_file
from pipetrain.system.extras import import_extra
from pipetrain.system.home import expand_home

if TYPE_CHECKING:
    from pipetrain.run_report.settings import Differences
    from pipetrain.run_report.summary import Summary

log = logging.getLogger(__name__)

_PAGE_SUFFIXES = (".html", ".htm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="RUN_OR_MODEL",
        help="a run's folder, a checkpoint, a fairseq .pt, a Hugging Face folder or "
        "hf://OWNER/NAME",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")
    parser.add_argument(
        "--html",
        metavar="FILE",
        help="also write a page with the curves, the lanes' timeline and the worst sentences",
    )


def run(args: argparse.Namespace, config: Config) -> None:
    if "" in args.models:
        raise UserError("RUN_OR_MODEL is empty. Name a run's folder or a model.")
    page = None if args.html is None else _check_page_path(args.html)

    from pipetrain.cli.writing import check_redirection
    from pipetrain.loading.models import ensemble_member_names, model_files
    from pipetrain.run_report.settings import differing_settings
    from pipetrain.run_report.subjects import open_subject, short_labels
    from pipetrain.run_report.summary import summarize
    from pipetrain.run_report.tables import overview_table, score_tables, settings_table
    from pipetrain.run_report.text import format_report

    names = [member for name in args.models for member in ensemble_member_names(name)]
    subjects, labels = list(map(open_subject, names)), short_labels(names)
    inputs = [file for subject in subjects for file in model_files(subject.folder or subject.name)]
    check_redirection(inputs)
    summaries, differences = list(map(summarize, subjects, labels)), differing_settings(subjects)
    tables = [overview_table(summaries), *score_tables(summaries)]
    if len(subjects) > 1:
        tables.append(settings_table(differences, len(subjects)))
    if page:
        from pipetrain.run_report.page import render_page

        with replace_file(page, inputs, ours=_is_report) as file:
            # A folder's name need not be UTF-8.
            file.write_text(render_page(subjects, labels, tables), "utf-8", "backslashreplace")
        log.info(f"wrote {args.html}")
    print(_to_json(summaries, differences) if args.json else format_report(labels, tables))


def _check_page_path(name: str) -> Path:
    """Return the path of --html. No file of a run or a model has a page's suffix."""
    import_extra("matplotlib", "plot")
    path = expand_home(name)
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        raise UserError(f"--html has {name!r}. Name a file that ends in .html.")
    if Path(target := os.path.realpath(path)).suffix.lower() not in _PAGE_SUFFIXES:
        raise UserError(f"--html has {name}, which is a link to {target}. Name another file.")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (Path raises for a name that is too long)
        raise UserError(f"--html has {name}, but there is no folder {path.parent}. Make it first.")
    return path


def _is_report(path: Path) -> bool:
    """Return whether a file is an earlier report, which may be replaced."""
    with path.open("rb") as file:
        return b'<meta name="generator" content="pipetrain' in file.read(1024)


def _to_json(summaries: Sequence["Summary"], differences: "Differences") -> str:
    """Return the report as one line of JSON, with null for NaN and infinity."""
    report = {
        "runs": list(map(asdict, summaries)),
        "differences": {
            key: {summaries[index].label: value for index, value in values.items()}
            for key, values in differences.items()
        },
    }
    with_nulls = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps(with_nulls)
