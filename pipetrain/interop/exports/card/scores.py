"""A card's validation scores. It shows only those that were measured on the exported weights."""

import re
from pathlib import PurePath

from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.interop.exports.card.facts import ExportFacts
from pipetrain.interop.exports.card.languages import describe_direction
from pipetrain.interop.exports.card.markdown import bullets, quoted, section
from pipetrain.interop.exports.card.settings import SEARCH_KEYS, as_flags
from pipetrain.schema.metrics import TITLES, format_score

_METRICS = TITLES | {
    "scorer": "The author's own scorer",
    "length_ratio": "Length ratio",
    "loss": "Loss, by the training objective",
    "nll_loss": "Negative log-likelihood, in bits a token",
    "ppl": "Perplexity",
}
_WORD = re.compile(r"[\w-]+")
_TITLE = "## Scores"


def scores_section(facts: ExportFacts) -> str:
    progress, validated_ema = facts.checkpoint.progress, facts.checkpoint.config.generation.use_ema
    if progress.averaged:
        return section(_TITLE, "None: these weights are a mean of checkpoints, and have no scores.")
    if facts.uses_ema != validated_ema:
        validated = "the moving average of these weights" if validated_ema else "the raw weights"
        return section(_TITLE, f"None: the run validated {validated}, which this export lacks.")
    if not (paragraphs := _own_scores(facts)):
        return section(_TITLE, "None are recorded for these weights.")
    opening = (
        f"These are validation scores, which pipetrain measured after update "
        f"{progress.num_updates:,}. They are not test scores: validation may have chosen this "
        "checkpoint."
    )
    differences = bullets(_differences(facts))
    closing = "This export's own scores may differ:" if differences else ""
    return section(_TITLE, opening, *paragraphs, closing, differences)


def _own_scores(facts: ExportFacts) -> list[str]:
    """Return a title and a list for each set that was scored at the checkpoint's last update."""
    progress, paragraphs = facts.checkpoint.progress, []
    for number, scores in enumerate(progress.last_validation, 1):
        if scores.update == progress.num_updates:
            paragraphs += [_set_title(scores, number, facts), _list_scores(scores)]
    is_best = progress.best_update == progress.num_updates and progress.best_metric in _METRICS
    if is_best and progress.best is not None and not progress.last_validation:
        # An older checkpoint has just the score that made it the best.
        line = _score_line(progress.best_metric, progress.best)
        return [bullets([line]), "The checkpoint records no other score, and no signature."]
    return paragraphs


def _list_scores(scores: ValidationScores) -> str:
    lines = []
    for metric in filter(scores.scores.__contains__, _METRICS):
        line, signature = _score_line(metric, scores.scores[metric]), scores.signatures.get(metric)
        if signature and metric != "scorer" and not re.search(r"[/\\`\n]", signature):
            line += f" (`{signature}`)"
        lines.append(line)
    return bullets(lines)


def _score_line(metric: str, score: float) -> str:
    return f"{_METRICS[metric]}: {format_score(metric, score)}"


def _set_title(scores: ValidationScores, number: int, facts: ExportFacts) -> str:
    """Describe a set. Its stored name may have a folder's, so only words that were given appear."""
    data = facts.checkpoint.config.data
    corpus, _, split = scores.subset.rpartition("/")
    given = [*data.valid_subsets, *(entry.get("name") for entry in data.corpora or ())]
    words = [w for w in (corpus, split.partition(".")[0]) if w in given and _WORD.fullmatch(w)]
    parts = [f"Set {number}", *map(quoted, words)]
    if direction := _set_direction(corpus, split, facts):
        parts.append(describe_direction(*direction))
    return f"{', '.join(parts)}, {scores.sentences:,} sentences:"


def _set_direction(corpus: str, split: str, facts: ExportFacts) -> tuple[str, str] | None:
    """Return the languages of a set named such as news/valid or valid.en-de, if they are known."""
    data, tokenizer = facts.checkpoint.config.data, facts.checkpoint.tokenizer
    entries = data.corpora or [{}]
    run = tokenizer if tokenizer and not data.corpora else data
    source, target = run.source_lang or "", run.target_lang or ""
    directions = [
        (entry.get("source_lang", source), entry.get("target_lang", target)) for entry in entries
    ]
    known = [direction for direction in directions if all(direction)]
    for source, target in known:
        if split.endswith(f".{target}-{source}"):
            return target, source
    if split not in data.valid_subsets:
        return None
    matching = {
        direction
        for entry, direction in zip(entries, directions, strict=True)
        if corpus == entry.get("name", PurePath(entry.get("path", "")).name)
        or corpus.endswith(f".{direction[0]}-{direction[1]}")
    }
    direction, *others = matching or set(directions)
    return direction if direction in known and not others else None


def _differences(facts: ExportFacts) -> list[str]:
    """List what the export does otherwise than validation did."""
    run, ours, theirs = facts.checkpoint.config, facts.model.tokenizer, facts.checkpoint.tokenizer
    lines = []
    if facts.quantization not in (None, "float32"):
        lines.append(f"Its weights were rounded to {facts.quantization} afterwards.")
    if run.model.is_quantized:
        lines.append(f"Validation held the frozen matrices in {run.model.quantize}; it does not.")
    if changed := [key for key in SEARCH_KEYS if key.get(run) != key.get(facts.model.config)]:
        lines.append(f"Its search is not that of validation, which had {as_flags(changed, run)}.")
    setup = ("source_lang", "target_lang", "source_prefix", "prompt")
    if theirs and any(getattr(ours, name) != getattr(theirs, name) for name in setup):
        lines.append("It is set up for other languages, or another prefix or prompt, than the run.")
    return lines
