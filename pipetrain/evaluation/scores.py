"""A split's translations as text, and sacreBLEU's scores for them."""

import logging
import unicodedata
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Score
from sacrebleu.significance import PairedTest, Result

from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer, UnicodeForm
from pipetrain.evaluation import word_breaks
from pipetrain.schema import GenerationConfig

log = logging.getLogger(__name__)

MOST_COMPARED = 20_000
"""The most sentences to compare. sacreBLEU holds all resamples at once: 1.6 GB for so many."""


class Comparison(NamedTuple):
    """A baseline's scores, and the chance of so large a difference between equal systems."""

    baseline_bleu: float
    p_value: float
    baseline_chrf: float
    chrf_p_value: float
    paired_signature: str


@dataclass(frozen=True)
class Translations:
    """Hypotheses and their references, as text. A method's `tokenizer` names one of sacreBLEU's."""

    hypotheses: list[str]
    references: list[str]
    language: str = ""
    form: UnicodeForm | None = None
    """The model's tokeniser puts text in this form of Unicode, so both sides are scored in it."""
    lowercase: bool = False
    """Whether BLEU ignores case. chrF never does, as with sacreBLEU's own flag."""

    @staticmethod
    def from_text(
        hypotheses: list[str], references: list[str], tokenizer: Tokenizer, config: GenerationConfig
    ) -> "Translations":
        """Pair the lines, with the language and the Unicode form of the model's tokenizer."""
        language, form = tokenizer.target_code, tokenizer.unicode_form
        return Translations(hypotheses, references, language, form, config.sacrebleu_lowercase)

    def bleu(self, tokenizer: str) -> tuple[float, str]:
        """Return the BLEU score and its signature."""
        metric = self._bleu_metric(tokenizer)
        score = self._score(metric).score
        if any(self._normalise(side) != side for side in (self.hypotheses, self.references)):
            plain = metric.corpus_score(self.hypotheses, [self.references]).score
            log.log(
                logging.INFO if plain == score else logging.WARNING,
                f"the tokeniser normalises text to Unicode's {self.form}, so scores compare both "
                f"sides in that form. The sacrebleu command does not: it gives BLEU {plain:.2f}.",
            )
        return score, str(metric.get_signature())

    def chrf(self) -> float:
        return self._score(CHRF()).score

    def summary(self, metric: str, tokenizer: str) -> str:
        """Return sacreBLEU's own line for `chrf`, or else for BLEU."""
        return self._score(CHRF() if metric == "chrf" else self._bleu_metric(tokenizer)).format()

    def compare(self, baseline: list[str], tokenizer: str) -> Comparison:
        """Test the scores against a baseline's hypotheses, by sacreBLEU's paired bootstrap."""
        systems = {"baseline": self._normalise(baseline), "model": self._normalise(self.hypotheses)}
        metrics = {"bleu": self._bleu_metric(tokenizer), "chrf": CHRF()}
        test = PairedTest(list(systems.items()), metrics, [self._normalise(self.references)], "bs")
        signatures, results = test()

        def outcome(name: str) -> tuple[float, float]:
            """Return the baseline's score and the p-value for one metric."""
            rival, model = results[name]
            assert isinstance(model, Result) and isinstance(rival, Result) and model.p_value
            # For no difference at all, sacreBLEU gives its smallest p-value.
            return rival.score, 1.0 if model.score == rival.score else model.p_value

        bleu, chrf = signatures
        return Comparison(*outcome(bleu), *outcome(chrf), str(signatures[bleu]))

    def _bleu_metric(self, tokenizer: str) -> BLEU:
        return BLEU(self.lowercase, force=True, tokenize=self._choose_tokenizer(tokenizer))

    def _score(self, metric: BLEU | CHRF) -> Score:
        hypotheses, references = self._normalise(self.hypotheses), self._normalise(self.references)
        return metric.corpus_score(hypotheses, [references])

    def _normalise(self, lines: list[str]) -> list[str]:
        """Return the lines in the Unicode form that is scored."""
        return [unicodedata.normalize(self.form, line) for line in lines] if self.form else lines

    def _choose_tokenizer(self, asked: str) -> str:
        """Return the tokenizer that BLEU uses, and warn if it cannot find the text's words."""
        usual = word_breaks.for_language(self.language)
        needed = word_breaks.for_text(self.references)
        name = (usual or needed or "13a") if asked == "auto" else asked
        if needed and name in ("13a", "intl", "none"):
            log.warning(
                f"the references have few spaces between words, so BLEU with {name} means little. "
                f"Use --sacrebleu-tokenizer {usual or needed}."
            )
        elif needed and asked == "auto" and not usual:
            log.info(
                "the references have few spaces between words, so BLEU is that of "
                f"--sacrebleu-tokenizer {name}. Give the sacrebleu command -tok {name}."
            )
        word_breaks.require(name)
        return name


def read_references(split: Split, tokenizer: Tokenizer, config: GenerationConfig) -> list[str]:
    """Return the references in the form in which the model writes text."""
    if (lines := split.references()) is not None:
        clean = partial(tokenizer.postprocess, remove_bpe=config.remove_bpe, detok=config.detok)
        return list(map(clean, lines))
    decode = partial(tokenizer.decode, remove_bpe=config.remove_bpe, detok=config.detok)
    return [decode(split.target[line], unknown="UNKNOWNTOKENINREF") for line in range(len(split))]


def unknown_word(split: Split) -> str:
    """Return the text of a hypothesis's unknown token. Against ids alone, it matches nothing."""
    return "UNKNOWNTOKENINHYP" if split.references() is None else "<unk>"


def prepare_to_score(split: Split, tokenizer: Tokenizer, config: GenerationConfig) -> None:
    """Read the references, and refuse ahead of the slow work if the scores would fail."""
    split.references()
    asked = config.sacrebleu_tokenizer
    name = word_breaks.for_language(tokenizer.target_code) if asked == "auto" else asked
    if name:
        word_breaks.require(name)
