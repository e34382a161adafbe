"""The settings by which a corpus is prepared."""

from dataclasses import dataclass
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.text import checksum
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError


@dataclass(frozen=True)
class DictionaryRule:
    """One side's dictionary: a file to reuse, or limits on the one that is counted."""

    file: Path | None = None
    threshold: int = 0
    max_size: int = -1


@dataclass(frozen=True)
class Recipe:
    """The settings that a vocabulary depends on, besides the text."""

    source_lang: str
    target_lang: str
    segmenter: Segmenter
    vocab_size: int
    joined: bool
    rules: tuple[DictionaryRule, DictionaryRule] = (DictionaryRule(), DictionaryRule())
    only_source: bool = False
    """The text has no targets. Both paths of a `Bitext` are then the source's."""
    given: SubwordTokenizer | None = None
    """A trained model's tokenizer, which leaves nothing to learn."""
    case_share: float = 0.0
    """The value of --augment-case, for which the vocabulary gets tokens in the other cases."""
    both_ways: bool = False
    """Whether the targets serve as sources too."""

    def __post_init__(self) -> None:
        source, target = self.rules
        if self.learns_sentencepiece and self.has_rules:
            raise UserError(
                "sentencepiece, the default, makes its own dictionary of --vocab-size entries. Add "
                "--bpe none to use --srcdict, --tgtdict, --threshold* or --nwords*."
            )
        if self.joined and source.file and target.file and source.file != target.file:
            raise UserError("--joined-dictionary takes --srcdict or --tgtdict, but found both.")

    @property
    def learns_sentencepiece(self) -> bool:
        return self.segmenter.bpe == "sentencepiece" and not self.segmenter.model

    @property
    def learns_other_cases(self) -> bool:
        """Whether --augment-case adds to a vocabulary that is learned or counted."""
        is_given = self.given or all(rule.file for rule in self.rules)
        has_pieces = self.segmenter.bpe == "sentencepiece" and not self.has_rules
        is_open = self.learns_sentencepiece or not (is_given or has_pieces)
        return bool(self.case_share) and is_open and not self.segmenter.lowercase

    @property
    def has_rules(self) -> bool:
        """Whether a dictionary is given or limited."""
        return set(self.rules) != {DictionaryRule()}

    @property
    def shares_dictionary(self) -> bool:
        """Whether one dictionary serves both languages."""
        both_given = all(rule.file for rule in self.rules)
        return self.joined or (self.segmenter.bpe == "sentencepiece" and not both_given)

    @property
    def knows_target(self) -> bool:
        """Whether there will be a target dictionary, which --only-source may leave out."""
        given = self.given or self.rules[1].file
        return not self.only_source or self.shares_dictionary or bool(given)

    def sides(self, text: Bitext) -> list[Path]:
        """Return the files of `text` that are prepared: both, or only the source's."""
        return [text.source] if self.only_source else [text.source, text.target]

    def key(self) -> tuple[object, ...]:
        """Return the settings that take effect, with checksums in place of paths."""
        rules = [
            (rule.file and checksum(rule.file), rule.threshold, rule.max_size)
            for rule in self.rules
        ]
        shape = self.vocab_size if self.learns_sentencepiece else (self.joined, rules)
        # Prepared folders store the key's hash, so a setting that is not used adds nothing to it.
        cases = self.learns_other_cases and ("cases", self.case_share, self.both_ways)
        further = filter(None, [self.only_source, self.given and self.given.to_files(), cases])
        return self.source_lang, self.target_lang, self.segmenter, shape, *further
