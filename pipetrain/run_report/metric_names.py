"""How a report names, orders and prints the scores."""

import math
from collections.abc import Iterable

_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "scorer": "scorer",
    "loss": "loss",
    "nll_loss": "NLL loss",
    "ppl": "perplexity",
    "length_ratio": "length ratio",
}
_TWO_DECIMALS = {"bleu", "chrf", "chrf++", "ter", "rouge1", "rouge2", "rougeL", "ppl"}


def metric_title(metric: str) -> str:
    return _TITLES.get(metric, metric)


def sort_metrics(metrics: Iterable[str]) -> list[str]:
    """Return each metric once: those of the text, then the losses, then any others."""
    present = set(metrics)
    return [metric for metric in _TITLES if metric in present] + sorted(present - _TITLES.keys())


def format_score(metric: str | None, score: float) -> str:
    if not math.isfinite(score):
        return "not finite"
    if abs(score) >= 1e6:
        return f"{score:.2e}"
    return f"{score:.2f}" if metric in _TWO_DECIMALS else f"{score:.3f}"
