"""The report as one HTML file, which has no script and fetches nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from pipetrain import __version__
from pipetrain.reporting.run_files import TRACE
from pipetrain.reporting.worst_sentences import WorstSentences, read_worst_sentences
from pipetrain.run_report.curves import draw_charts, line_style
from pipetrain.run_report.subjects import Subject
from pipetrain.run_report.svg import report_style
from pipetrain.run_report.tables import Table
from pipetrain.run_report.timeline import Timeline, draw_timeline


@dataclass(frozen=True)
class _Run:
    """What the page shows of one run alone."""

    label: str
    colour: str
    dashes: str
    has_folder: bool
    timeline: Timeline | None
    worst: list[WorstSentences]


def render_page(subjects: Sequence[Subject], labels: Sequence[str], tables: Sequence[Table]) -> str:
    """Return the page. All text that goes into the template is escaped."""
    with report_style():
        charts = draw_charts(subjects)
        runs = [
            _Run(
                label, *line_style(index), bool(subject.folder), _timeline(subject), _worst(subject)
            )
            for index, (subject, label) in enumerate(zip(subjects, labels, strict=True))
        ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        runs=runs, tables=tables, charts=charts, version=__version__
    )


def _timeline(subject: Subject) -> Timeline | None:
    trace = subject.find_run_file(TRACE)
    return draw_timeline(trace) if trace else None


def _worst(subject: Subject) -> list[WorstSentences]:
    """Return the run's worst sentences, if they are those of the checkpoint that is shown."""
    if not subject.folder:
        return []
    sets = read_worst_sentences(subject.folder)
    if subject.model:
        return [worst for worst in sets if worst.update == subject.model.progress.num_updates]
    return sets
