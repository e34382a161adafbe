"""The names of the metrics on translations, and which of them a command's settings ask for."""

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
