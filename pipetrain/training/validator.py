"""Scores the model on a validation set, as it stands on its lanes."""

import heapq
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.evaluation.metrics import Evaluation, MetricSettings, sentence_chrf
from pipetrain.evaluation.scorer import Interrupted
from pipetrain.evaluation.scores import Translations
from pipetrain.evaluation.validation import measure_loss, translate_split
from pipetrain.inference.generator import SequenceGenerator
from pipetrain.loading.batches import Loader
from pipetrain.reporting.bars import RunBar
from pipetrain.reporting.worst_sentences import KEPT_SENTENCES, ScoredSentence, WorstSentences
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.team import Team
from pipetrain.training.stopping import StopRequest

_SPEED_KEYS = ("wps", "ups", "wpb", "bsz")


@dataclass
class Validation:
    """What was measured on one set."""

    subset: str
    update: int
    sentences: int
    values: dict[str, float]
    """The row for the log: losses, speed and scores."""
    signatures: dict[str, str] = field(default_factory=dict)
    text: Translations | None = None

    def for_checkpoint(self) -> ValidationScores:
        scores = {key: value for key, value in self.values.items() if key not in _SPEED_KEYS}
        return ValidationScores(self.subset, self.update, self.sentences, scores, self.signatures)

    def worst_sentences(self) -> WorstSentences:
        """Return the translations with the lowest chrF. A blank reference says nothing of one."""
        text = self.text
        assert text
        sides = text.sources, text.hypotheses, text.references, sentence_chrf(text)
        scored = [
            ScoredSentence(line + 1, source, translation, reference, chrf)
            for line, source, translation, reference, chrf in zip(text.lines, *sides, strict=True)
            if reference
        ]
        worst = heapq.nsmallest(KEPT_SENTENCES, scored, key=lambda sentence: sentence.chrf)
        return WorstSentences(self.subset, self.update, worst)


@dataclass
class Validator:
    """Measures losses and, if the run asks for them, translates and scores."""

    engine: Engine
    team: Team
    stop: StopRequest
    bar: RunBar
    chunks: int
    tokens_per_chunk: float

    def validate(self, loader: Loader, update: int) -> Validation:
        """Measure the set of `loader`. All processes call this, and get the same numbers."""
        task, split = loader.task, loader.split
        with self.bar.validating(len(split)) as advance:
            meter = measure_loss(self.engine, loader, self.chunks, self.stop.check)
            result = Validation(split.name, update, len(split), meter.summary(loader.pair_metrics))
            if not task.config.validation.eval_bleu:
                return result

            def on_progress(sentences: int) -> None:
                self.stop.check()
                advance(sentences)

            generator = SequenceGenerator(task, self.engine, self.tokens_per_chunk)
            text = result.text = translate_split(task, generator, split, on_progress)
        settings = replace(MetricSettings.of(task.config), should_stop=self.stop.is_requested)
        scores, result.signatures = self.team.run_on_leader(lambda: self._score(text, settings))
        self.stop.check()
        result.values |= scores
        return result

    def _score(
        self, text: Translations, settings: MetricSettings
    ) -> tuple[dict[str, float], dict[str, str]]:
        """Return scores and signatures. After a failure or a signal, the next check stops."""
        with self.stop.defer_failure(), suppress(Interrupted):
            evaluation = Evaluation(text, settings)
            return evaluation.scores, evaluation.signatures
        return {}, {}
