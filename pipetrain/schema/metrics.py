"""The metrics: their names in settings and in logs, and how their scores are shown."""

import math
from collections.abc import Iterable

from pipetrain.errors import UserError, did_you_mean

SCORER = "scorer"
LENGTH_RATIO = "length_ratio"
SCORES_OF_METRIC = {
    "bleu": ("bleu",),
    "chrf": ("chrf",),
    "chrf++": ("chrf++",),
    "ter": ("ter",),
    "rouge": ("rouge1", "rouge2", "rougeL"),
    SCORER: (SCORER,),
}
"""The keys under which each metric is reported."""
METRIC_OF_SCORE = {score: name for name, scores in SCORES_OF_METRIC.items() for score in scores}
LOSSES = ("loss", "nll_loss", "ppl")
LOWER_IS_BETTER = (*LOSSES, "ter")
TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    SCORER: "scorer",
    "loss": "loss",
    "nll_loss": "NLL loss",
    "ppl": "perplexity",
    LENGTH_RATIO: "length ratio",
}
DECIMALS = dict.fromkeys(TITLES, 2) | {"loss": 3, "nll_loss": 3, LENGTH_RATIO: 3, SCORER: 4}
_SPELLINGS = {name.lower(): METRIC_OF_SCORE.get(name, name) for name in ("rouge", *METRIC_OF_SCORE)}


def metric_names(typed: Iterable[str]) -> list[str]:
    """Return the metrics that these entries of --metrics name, each once. Case does not matter."""
    names = []
    for entry in typed:
        if entry.lower() not in _SPELLINGS:
            raise UserError(
                f"--metrics has {entry}, but takes bleu, chrf, chrf++, ter and rouge."
                + (did_you_mean(entry.lower(), _SPELLINGS) or " --scorer runs any other metric.")
            )
        names.append(_SPELLINGS[entry.lower()])
    return list(dict.fromkeys(names))


def deciding_score(typed: Iterable[str]) -> str:
    """Return the score that picks the best model by default: BLEU, or else the first metric's."""
    names = metric_names(typed)
    return "bleu" if "bleu" in names else SCORES_OF_METRIC[names[0]][-1]


def metric_title(score: str) -> str:
    return TITLES.get(score, score)


def sort_metrics(scores: Iterable[str]) -> list[str]:
    """Return each key once: those of the text, then the losses, then any others."""
    present = set(scores)
    return [score for score in TITLES if score in present] + sorted(present - TITLES.keys())


def format_score(key: str | None, score: float) -> str:
    """Return a score in as many digits as are usual for it."""
    if not math.isfinite(score):
        return "not finite"
    return f"{score:.2e}" if abs(score) >= 1e6 else f"{score:.{DECIMALS.get(key or '', 3)}f}"
