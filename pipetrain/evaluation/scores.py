"""A split's translations as text, and sacreBLEU's scores for them."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest, Result

from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer, UnicodeForm
from pipetrain.evaluation import word_breaks
from pipetrain.schema import GenerationConfig

log = logging.getLogger(__name__)

MOST_COMPARED = 20_000
"""Sentences. sacreBLEU holds all of its resamples at once, which is 1.6 GB for so many."""


class Comparison(NamedTuple):
    """A baseline's scores, and the chance of so large a difference between equal systems."""

    baseline_bleu: float
    p_value: float
    baseline_chrf: float
    chrf_p_value: float
    paired_signature: str


@dataclass(frozen=True)
class Translations:
    hypotheses: list[str]
    references: list[str]
    language: str = ""
    form: UnicodeForm | None = None
    """The model's tokeniser puts text in this form of Unicode, so both sides are scored in it."""
    lowercase: bool = False
    """For BLEU alone, as with sacreBLEU's own flag."""

    @staticmethod
    def of(
        outputs: Sequence[Sequence[int]],
        split: Split,
        tokenizer: Tokenizer,
        config: GenerationConfig,
    ) -> "Translations":
        """Pair the ids of a translation for each line with the split's references."""
        hypotheses = [
            tokenizer.decode(
                ids, remove_bpe=config.remove_bpe, detok=config.detok, unknown=unknown_word(split)
            )
            for ids in outputs
        ]
        references = references_of(split, tokenizer, config)
        return Translations.of_text(hypotheses, references, tokenizer, config)

    @staticmethod
    def of_text(
        hypotheses: list[str], references: list[str], tokenizer: Tokenizer, config: GenerationConfig
    ) -> "Translations":
        details = tokenizer.target_code, tokenizer.unicode_form, config.sacrebleu_lowercase
        return Translations(hypotheses, references, *details)

    def bleu(self, tokenizer: str) -> tuple[float, str]:
        """The score and its signature."""
        metric = self._bleu(tokenizer)
        hypotheses, references = self._normalised()
        score = metric.corpus_score(hypotheses, [references]).score
        if (hypotheses, references) != (self.hypotheses, self.references):
            plain = metric.corpus_score(self.hypotheses, [self.references]).score
            log.log(
                logging.INFO if plain == score else logging.WARNING,
                f"the tokeniser normalises text to Unicode's {self.form}, so scores compare both "
                f"sides in that form. The sacrebleu command does not: it gives BLEU {plain:.2f}.",
            )
        return score, str(metric.get_signature())

    def chrf(self) -> float:
        hypotheses, references = self._normalised()
        return CHRF().corpus_score(hypotheses, [references]).score

    def summary(self, metric: str, tokenizer: str) -> str:
        """sacreBLEU's own line for `chrf`, or else for BLEU."""
        hypotheses, references = self._normalised()
        scorer = CHRF() if metric == "chrf" else self._bleu(tokenizer)
        return scorer.corpus_score(hypotheses, [references]).format()

    def compare(self, baseline: list[str], tokenizer: str) -> Comparison:
        """By sacreBLEU's paired bootstrap, with its own number of resamples and its own seed."""
        hypotheses, references = self._normalised()
        theirs = replace(self, hypotheses=baseline)._normalised()[0]
        metrics = {"bleu": self._bleu(tokenizer), "chrf": CHRF()}
        test = PairedTest(
            [("baseline", theirs), ("model", hypotheses)], metrics, [references], "bs"
        )
        signatures, results = test()

        def outcome(name: str) -> tuple[float, float]:
            other, own = results[name]
            assert isinstance(own, Result) and isinstance(other, Result) and own.p_value
            # For no difference at all, sacreBLEU gives its smallest p-value.
            return other.score, 1.0 if own.score == other.score else own.p_value

        bleu, chrf = signatures
        return Comparison(*outcome(bleu), *outcome(chrf), str(signatures[bleu]))

    def _bleu(self, tokenizer: str) -> BLEU:
        return BLEU(self.lowercase, force=True, tokenize=self._word_breaks(tokenizer))

    def _normalised(self) -> tuple[list[str], list[str]]:
        if self.form is None:
            return self.hypotheses, self.references
        normalise = partial(unicodedata.normalize, self.form)
        return list(map(normalise, self.hypotheses)), list(map(normalise, self.references))

    def _word_breaks(self, asked: str) -> str:
        own = word_breaks.for_language(self.language)
        needed = word_breaks.for_text(self.references)
        name = (own or needed or "13a") if asked == "auto" else asked
        if needed and name in ("13a", "intl", "none"):
            log.warning(
                f"the references have few spaces between words, so BLEU with {name} means little. "
                f"Use --sacrebleu-tokenizer {own or needed}."
            )
        elif needed and asked == "auto" and not own:
            log.info(
                "the references have few spaces between words, so BLEU is that of "
                f"--sacrebleu-tokenizer {name}. Give the sacrebleu command -tok {name}."
            )
        word_breaks.require(name)
        return name


def references_of(split: Split, tokenizer: Tokenizer, config: GenerationConfig) -> list[str]:
    """Return the references in the form in which the model writes text."""
    if (lines := split.references()) is not None:
        clean = partial(tokenizer.postprocess, remove_bpe=config.remove_bpe, detok=config.detok)
        return list(map(clean, lines))
    decode = partial(tokenizer.decode, remove_bpe=config.remove_bpe, detok=config.detok)
    return [decode(split.target[line], unknown="UNKNOWNTOKENINREF") for line in range(len(split))]


def unknown_word(split: Split) -> str:
    """Where only ids are known, an unknown token is a word that matches nothing, as in fairseq."""
    return "UNKNOWNTOKENINHYP" if split.references() is None else "<unk>"


def prepare_to_score(split: Split, tokenizer: Tokenizer, config: GenerationConfig) -> None:
    """Read the references, and refuse ahead of the slow work if the scores would fail."""
    split.references()
    asked = config.sacrebleu_tokenizer
    word_breaks.require(
        word_breaks.for_language(tokenizer.target_code) or "" if asked == "auto" else asked
    )
