"""The report as one HTML file, which has no script and fetches nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from pipetrain import __version__
from pipetrain.reporting.run_files import TRACE
from pipetrain.reporting.worst_sentences import WorstSentences, read_worst_sentences
from pipetrain.run_report.curves import draw_charts, line_style
from pipetrain.run_report.sources import Source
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


def render_page(sources: Sequence[Source], labels: Sequence[str], tables: Sequence[Table]) -> str:
    """Return the page. All text that goes into the template is escaped."""
    with report_style():
        charts = draw_charts(sources)
        runs = [
            _Run(label, *line_style(index), bool(source.folder), _timeline(source), _worst(source))
            for index, (source, label) in enumerate(zip(sources, labels, strict=True))
        ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        runs=runs, tables=tables, charts=charts, version=__version__
    )


def _timeline(source: Source) -> Timeline | None:
    trace = source.find_run_file(TRACE)
    return draw_timeline(trace) if trace else None


def _worst(source: Source) -> list[WorstSentences]:
    """Return the run's worst sentences, unless the source is another checkpoint than the best."""
    if not source.folder:
        return []
    sets = read_worst_sentences(source.folder)
    if source.model and not source.is_run:
        return [worst for worst in sets if worst.update == source.model.progress.num_updates]
    return sets
