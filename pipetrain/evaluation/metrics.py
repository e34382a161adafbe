"""The metrics on translations: sacreBLEU's, ROUGE and the user's scorer, behind one interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from statistics import fmean

import numpy as np
import regex
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest, Result

from pipetrain.data.scripts import HAN, KANA, SOUTHEAST_ASIAN
from pipetrain.errors import UserError
from pipetrain.evaluation import word_breaks
from pipetrain.evaluation.scorer import run_scorer
from pipetrain.evaluation.scores import Translations
from pipetrain.schema import Config
from pipetrain.schema.metrics import (
    LENGTH_RATIO,
    METRIC_OF_SCORE,
    SCORER,
    SCORES_OF_METRIC,
    metric_names,
)
from pipetrain.system.extras import import_extra

MOST_COMPARED = 20_000
"""The most sentences to compare. sacreBLEU holds all resamples at once: 1.6 GB for so many."""
_RESAMPLES, _RESAMPLING_SEED = 1000, 12345  # Both are sacreBLEU's.
_PLAIN_SHARE = 0.92  # German and French have more letters from a to z, and Czech has fewer.
_UNSPACED = f"{HAN}{KANA}{SOUTHEAST_ASIAN}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)


class SacrebleuMetric:
    """BLEU, chrF or TER, each of which sums its counts over the whole text."""

    def __init__(
        self,
        name: str,
        text: Translations,
        metric: BLEU | CHRF | TER,
        sentence_metric: BLEU | None = None,
    ) -> None:
        self._name, self._text, self._metric = name, text.normalised, metric
        self._sentence_metric = sentence_metric or metric
        self.corpus_score = metric.corpus_score(self._text.hypotheses, [self._text.references])
        self.scores = {name: self.corpus_score.score}
        self.signature = self.paired_signature = str(metric.get_signature())

    @cached_property
    def by_sentence(self) -> dict[str, list[float]]:
        pairs = zip(self._text.hypotheses, self._text.references, strict=True)
        score = self._sentence_metric.sentence_score
        return {self._name: [score(line, [reference]).score for line, reference in pairs]}

    def p_values(self, baseline: "SacrebleuMetric") -> dict[str, float]:
        """Return the result of sacreBLEU's paired bootstrap, and set `paired_signature`."""
        systems = {"baseline": baseline._text.hypotheses, "model": self._text.hypotheses}
        metrics, references = {self._name: self._metric}, [self._text.references]
        test = PairedTest(list(systems.items()), metrics, references, "bs")
        signatures, results = test()
        ((title, signature),) = signatures.items()
        self.paired_signature, result = str(signature), results[title][1]
        assert isinstance(result, Result) and result.p_value
        return {self._name: result.p_value}


class MeanMetric:
    """A metric whose scores are the means of its sentences' scores."""

    def __init__(self, by_sentence: dict[str, list[float]], signature: str) -> None:
        self.by_sentence, self.signature = by_sentence, signature
        self.scores = {key: fmean(values) for key, values in by_sentence.items()}
        self.paired_signature = f"bs:{_RESAMPLES}|seed:{_RESAMPLING_SEED}|{signature}".rstrip("|")

    def p_values(self, baseline: "MeanMetric") -> dict[str, float]:
        """Return the result of the test that sacreBLEU makes, for the means."""
        results = {}
        for key, values in self.by_sentence.items():
            gains = np.subtract(values, baseline.by_sentence[key])
            rng = np.random.default_rng(_RESAMPLING_SEED)
            resampled = np.abs(rng.choice(gains, (_RESAMPLES, len(gains))).mean(axis=1))
            as_large = (resampled - resampled.mean() > abs(gains.mean())).sum()
            results[key] = float(as_large + 1) / (_RESAMPLES + 1)
        return results


@dataclass(frozen=True)
class MetricSettings:
    """Which metrics to compute, and how."""

    names: Sequence[str]
    bleu_tokenizer: str = "auto"
    scorer: str | None = None
    should_stop: Callable[[], bool] = lambda: False
    """Asked while the scorer runs, which ends once this is true."""

    @staticmethod
    def of(config: Config, defaults: Sequence[str] = ("bleu",)) -> "MetricSettings":
        """Return --metrics or else `defaults`, with the scorer and what picks the best model."""
        validation = config.validation
        names = metric_names(validation.metrics or defaults)
        names += filter(None, [METRIC_OF_SCORE.get(config.checkpoint.best_checkpoint_metric)])
        names += [SCORER] if validation.scorer else []
        tokenizer = config.generation.sacrebleu_tokenizer
        return MetricSettings(list(dict.fromkeys(names)), tokenizer, validation.scorer)

    def try_out(self, references: Sequence[str], sources: Sequence[str]) -> None:
        """Refuse a missing library or a scorer that fails, ahead of the slow work."""
        if "rouge" in self.names:
            import_extra("rouge_score", "rouge")
        if self.scorer:
            run_scorer(self.scorer, sources, references, references)
        elif SCORER in self.names:
            raise UserError("the metric `scorer` is asked for, but there is no --scorer COMMAND.")


class Evaluation:
    """The scores of some translations, by each metric that the settings name."""

    def __init__(self, text: Translations, settings: MetricSettings) -> None:
        self.text, self._settings = text, settings
        self._tokenizer = text.bleu_tokenizer(settings.bleu_tokenizer)
        self._metrics = {name: self._measure(name) for name in settings.names}
        self.scores = {
            key: score for metric in self._metrics.values() for key, score in metric.scores.items()
        }
        counts = self._bleu.corpus_score
        self.scores[LENGTH_RATIO] = counts.ratio
        if "bleu" in self._metrics:
            text.explain_normalising(self._tokenizer, counts.score)

    @property
    def signatures(self) -> dict[str, str]:
        """How each score was computed. The scorer has none."""
        return {
            key: metric.signature
            for metric in self._metrics.values()
            for key in metric.scores
            if metric.signature
        }

    def by_sentence(self) -> list[dict[str, float]]:
        """Return the scores of each sentence."""
        columns: dict[str, list[float]] = {}
        for metric in self._metrics.values():
            columns |= metric.by_sentence
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def compare(self, hypotheses: list[str]) -> dict[str, float | str]:
        """Return a baseline's scores, and the chance of each difference between equal models."""
        baseline = Evaluation(self.text.with_hypotheses(hypotheses), self._settings)
        row: dict[str, float | str] = {}
        for name, metric in self._metrics.items():
            for key, p_value in metric.p_values(baseline._metrics[name]).items():  # type: ignore[arg-type]
                row[f"baseline_{key}"] = baseline.scores[key]
                # For no difference at all, the test gives its smallest p-value.
                is_equal = baseline.scores[key] == self.scores[key]
                row[detail_key(key, "p_value")] = 1.0 if is_equal else p_value
        first = self._metrics.get("bleu") or next(iter(self._metrics.values()))
        return row | {"paired_signature": first.paired_signature}

    @cached_property
    def _bleu(self) -> SacrebleuMetric:
        """BLEU, whose counts of words also give the length ratio."""
        text, tokenizer = self.text, self._tokenizer
        for_sentences = text.bleu_metric(tokenizer, effective_order=True)
        return SacrebleuMetric("bleu", text, text.bleu_metric(tokenizer), for_sentences)

    def _measure(self, name: str) -> SacrebleuMetric | MeanMetric:
        text, settings = self.text, self._settings
        if name == "bleu":
            return self._bleu
        if name == "rouge":
            return _rouge(text.normalised)
        if name == SCORER:
            assert settings.scorer
            sides = text.sources, text.hypotheses, text.references
            scores = run_scorer(settings.scorer, *sides, settings.should_stop)
            return MeanMetric({SCORER: scores}, "")
        if name == "ter":
            return _ter(text)
        return SacrebleuMetric(name, text, CHRF(word_order=2 if name == "chrf++" else 0))


def detail_key(score: str, detail: str) -> str:
    """Return the JSON key for a score's `p_value` or `signature`. BLEU's has no prefix."""
    return detail if score == "bleu" else f"{score}_{detail}"


def sentence_chrf(text: Translations) -> list[float]:
    """Return the chrF of each translation."""
    pairs = zip(text.normalised.hypotheses, text.normalised.references, strict=True)
    return [CHRF().sentence_score(line, [reference]).score for line, reference in pairs]


class _UnicodeTokenizer:
    """Finds words in any script. Where a script has no spaces, each character is a word."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def _ter(text: Translations) -> SacrebleuMetric:
    """Return TER, on characters where the script has no spaces between words."""
    unspaced = word_breaks.for_text(text.references)
    if unspaced != "char" or word_breaks.for_language(text.language):
        is_asian = bool(unspaced)
        return SacrebleuMetric("ter", text, TER(normalized=is_asian, asian_support=is_asian))
    hypotheses, references = (  # sacreBLEU has no rule for Thai and its neighbours.
        [regex.sub(f"[{_UNSPACED}]", r" \g<0> ", line) for line in side]
        for side in (text.normalised.hypotheses, text.normalised.references)
    )
    metric = SacrebleuMetric("ter", Translations(hypotheses, references), TER())
    metric.signature += "|split:char"
    return metric


def _rouge(text: Translations) -> MeanMetric:
    """Return rouge-score's F-measures from 0 to 100, without stemming."""
    # The library's own tokeniser drops all letters but a to z.
    references = " ".join(text.references)
    letters, kept = (len(regex.findall(kind, references)) for kind in (r"\p{L}", "[a-zA-Z]"))
    is_plain = kept >= _PLAIN_SHARE * letters
    library_tokenizer = import_extra("rouge_score.tokenizers", "rouge").DefaultTokenizer()
    scorer = import_extra("rouge_score.rouge_scorer", "rouge").RougeScorer(
        SCORES_OF_METRIC["rouge"], tokenizer=library_tokenizer if is_plain else _UnicodeTokenizer()
    )
    rows = list(map(scorer.score, text.references, text.hypotheses))
    by_sentence = {key: [100.0 * row[key].fmeasure for row in rows] for key in rows[0]}
    tokenizer = "default" if is_plain else "unicode"
    return MeanMetric(by_sentence, f"stem:no|tok:{tokenizer}|rouge-score:{version('rouge-score')}")
