"""A split's translations as text, in the form and with the word breaks in which they are scored."""

import logging
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from sacrebleu.metrics import BLEU, CHRF

from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer, UnicodeForm
from pipetrain.evaluation import word_breaks
from pipetrain.schema import GenerationConfig

log = logging.getLogger(__name__)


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
    sources: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    """Each sentence's index in its split."""

    @staticmethod
    def from_text(
        hypotheses: list[str], references: list[str], tokenizer: Tokenizer, config: GenerationConfig
    ) -> "Translations":
        """Pair the lines, with the language and the Unicode form of the model's tokenizer."""
        language, form = tokenizer.target_code, tokenizer.unicode_form
        return Translations(hypotheses, references, language, form, config.sacrebleu_lowercase)

    @cached_property
    def normalised(self) -> "Translations":
        """The same text in the Unicode form that is scored."""
        if not self.form:
            return self
        hypotheses, references = (
            [unicodedata.normalize(self.form, line) for line in side]
            for side in (self.hypotheses, self.references)
        )
        return replace(self, hypotheses=hypotheses, references=references)

    def with_hypotheses(self, hypotheses: list[str]) -> "Translations":
        return replace(self, hypotheses=hypotheses)

    def summary(self, metric: str, tokenizer: str) -> str:
        """Return sacreBLEU's own line for `chrf`, or else for BLEU."""
        scorer = CHRF() if metric == "chrf" else self.bleu_metric(self.bleu_tokenizer(tokenizer))
        text = self.normalised
        return scorer.corpus_score(text.hypotheses, [text.references]).format()

    def bleu_metric(self, tokenizer: str, effective_order: bool = False) -> BLEU:
        return BLEU(self.lowercase, force=True, tokenize=tokenizer, effective_order=effective_order)

    def explain_normalising(self, tokenizer: str, bleu: float) -> None:
        """Log the BLEU of the sacrebleu command, if normalising has changed the text."""
        if self.normalised != self:
            plain = self.bleu_metric(tokenizer).corpus_score(self.hypotheses, [self.references])
            log.log(
                logging.INFO if plain.score == bleu else logging.WARNING,
                f"the tokeniser normalises text to Unicode's {self.form}, so scores compare both "
                "sides in that form. The sacrebleu command does not: it gives BLEU "
                f"{plain.score:.2f}.",
            )

    def bleu_tokenizer(self, asked: str) -> str:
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
