"""What `evaluate` prints of a split, and what it writes of each sentence."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipetrain.data.overlap import Overlap
from pipetrain.evaluation.metrics import Evaluation, detail_key
from pipetrain.reporting.reporter import format_values, to_json
from pipetrain.schema.metrics import LENGTH_RATIO, METRIC_OF_SCORE, TITLES, format_score
from pipetrain.system.terminal import fold


@dataclass(frozen=True)
class SplitResult:
    """All that is known of one model on one split."""

    losses: dict[str, float]
    evaluation: Evaluation
    seconds: float
    cut_sources: int
    overlap: Overlap | None
    """None if the training text is not at hand."""

    def row(self) -> dict[str, Any]:
        """Return the object that --json prints."""
        signatures, lines = self.evaluation.signatures, self.evaluation.text.lines
        row: dict[str, Any] = {**self.losses, **self.evaluation.scores}
        row |= {detail_key(key, "signature"): text for key, text in signatures.items()}
        row |= {"sentences": len(lines), "sentences_per_second": len(lines) / self.seconds}
        row["sources_in_training"] = row["references_in_training"] = None
        if self.overlap:
            row["sources_in_training"] = len(self.overlap.sources.intersection(lines))
            row["references_in_training"] = len(self.overlap.references.intersection(lines))
        if self.cut_sources:
            row["cut_sources"] = self.cut_sources
        return row

    def sentence_rows(self) -> Iterator[str]:
        """Yield a line of JSON for each sentence, with its text and its scores."""
        text = self.evaluation.text
        sides = text.lines, text.sources, text.hypotheses, text.references
        for line, source, hypothesis, reference, scores in zip(
            *sides, self.evaluation.by_sentence(), strict=True
        ):
            row: dict[str, Any] = {"line": line + 1, **scores}
            row["source_in_training"] = line in self.overlap.sources if self.overlap else None
            row |= {"source": source, "hypothesis": hypothesis, "reference": reference}
            yield _one_line(json.dumps(row, ensure_ascii=False))


def print_row(
    row: dict[str, Any], name: str, subject: str, baseline: str | None, as_json: bool
) -> None:
    """Print a split's row. `subject` and `baseline` describe the two models."""
    if as_json:
        print(to_json(row))
        return
    keys = ("loss", "nll_loss", "ppl", *METRIC_OF_SCORE, LENGTH_RATIO, "cut_sources")
    scores = format_values({key: row[key] for key in keys if key in row})
    speed = f"{row['sentences']} sentences, {row['sentences_per_second']:.0f} a second"
    signatures = {
        TITLES[key].partition("-")[0]: row[detail_key(key, "signature")]  # One for all of ROUGE.
        for key in METRIC_OF_SCORE
        if detail_key(key, "signature") in row
    }
    lines = [f"{name} | {scores} | {speed}"]
    lines += [f"{title} signature: {text}" for title, text in signatures.items()]
    lines += [f"Scored: {subject}", f"In the training text: {_describe_overlap(row)}"]
    if baseline:
        tests = (
            f"{key} {format_score(key, row[f'baseline_{key}'])}, "
            f"p = {row[detail_key(key, 'p_value')]:.4f}"
            for key in METRIC_OF_SCORE
            if key in row
        )
        lines.append(f"baseline | {' | '.join(tests)}")
        lines += [f"Paired bootstrap signature: {row['paired_signature']}", f"Baseline: {baseline}"]
    print(fold("\n".join(lines), sys.stdout))


def _describe_overlap(row: dict[str, Any]) -> str:
    if row["sources_in_training"] is None:
        return "unknown, since that text is not at hand"
    counts = {side: row[f"{side}_in_training"] for side in ("sources", "references")}
    return " and ".join(
        f"{count:,} of the {side} ({count / row['sentences']:.1%})"
        for side, count in counts.items()
    )


def _one_line(text: str) -> str:
    """Escape the characters that JSON allows in text, but at which some readers end a line."""
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
