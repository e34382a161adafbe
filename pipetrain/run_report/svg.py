"""The look of the report's figures, and turning one into SVG that can stand inside a page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

_GREY = "#57606a"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # The browser draws the text, so it is small and can be searched.
    "svg.hashsalt": "pipetrain",  # The same runs give the same page.
    "text.parse_math": False,
    "font.size": 9.5,
    "path.simplify": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#afb8c1",
    "axes.labelcolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.color": "#afb8c1",
    "xtick.labelcolor": _GREY,
    "ytick.labelcolor": _GREY,
    "ytick.left": False,
}


@contextmanager
def report_style() -> Iterator[None]:
    """Draw in the report's style, whatever the user's matplotlibrc says."""
    with style.context(["default", _STYLE]):
        yield


def inline_svg(figure: Figure) -> Markup:
    """Return a figure as an <svg> element. matplotlib has escaped its text."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", dpi=200, transparent=True, metadata=no_metadata)
    document = text.getvalue()
    return Markup(document[document.index("<svg") :])
