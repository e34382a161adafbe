"""Changes the case of a training pair, by decoding its ids and encoding them again."""

import logging
from collections.abc import Iterator

import numpy as np

from pipetrain.data.augmenting.case import Recaser, can_show_upper
from pipetrain.data.corpora.split import Split
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.segmenter import moses_tokenize
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)

Pair = tuple[np.ndarray, np.ndarray]

_SAMPLE_SIZE = 200
_MOST_RECASED = 50_000
_LETTER_BY_LETTER = 2  # From so many times the tokens on, a vocabulary spells capitals out.


class PairRecaser:
    """Changes the case of pairs of ids. One that cannot be changed safely comes back as it is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = _without_moses(tokenizer) if tokenizer.uses_moses else tokenizer
        self._unknown = tokenizer.vocabulary.unknown
        self._prefix = self._tokenizer.source_prefix.strip()
        inside_words = tokenizer.subword_method not in ("subword_nmt", "none")
        self._source, self._target = (
            Recaser(lang, tokenizer.fixed_tokens, tokenizer.subword_mark, inside_words)
            for lang in (tokenizer.source_lang, tokenizer.target_lang)
        )

    def upper(self, source: np.ndarray, target: np.ndarray) -> Pair:
        """Put both sides in capitals."""
        tokenizer, (task, text) = self._tokenizer, self._source_text(source)
        if not can_show_upper(text) or (upper := self._source.upper(text)) == text:
            return source, target
        translation = tokenizer.decode(target)
        if not np.array_equal(tokenizer.encode_target(translation), target):
            return source, target
        new_source = tokenizer.encode_source(task + upper)
        new_target = tokenizer.encode_target(self._target.upper(translation))
        is_spelled = self._is_spelled(new_source, source) and self._is_spelled(new_target, target)
        return (new_source, new_target) if is_spelled else (source, target)

    def lower(self, source: np.ndarray, target: np.ndarray) -> Pair:
        """Put the source in small letters. The target keeps its case, so the model restores it."""
        task, text = self._source_text(source)
        if (lower := self._source.lower(text)) == text:
            return source, target
        new_source = self._tokenizer.encode_source(task + lower)
        return (new_source if self._is_spelled(new_source, source) else source), target

    def _source_text(self, ids: np.ndarray) -> tuple[str, str]:
        """Return a source's own tag or task and its text. Both are empty if they lose anything."""
        line = self._tokenizer.decode_source(ids).removeprefix(self._prefix).lstrip()
        if not np.array_equal(self._tokenizer.encode_source(line), ids):
            return "", ""
        return self._tokenizer.split_prefix(line)

    def _is_spelled(self, new: np.ndarray, old: np.ndarray) -> bool:
        """Return whether the other case brings no unknown token."""
        return bool((new == self._unknown).sum() <= (old == self._unknown).sum())


def _without_moses(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer for text that Moses has tokenised. Detokenising would not be exact."""
    bare = tokenizer.without_detokenizing(joins_subwords=True)
    if tokenizer.tag or not (prefix := tokenizer.source_prefix):
        return bare
    words = moses_tokenize(prefix, tokenizer.source_lang, split_dashes=True)
    return bare.with_flags(DataConfig(source_prefix=f"{words} "))


def recased_pairs(split: Split, tokenizer: Tokenizer) -> Iterator[Pair]:
    """Yield both forms of the split's pairs, or of some tens of thousands of them."""
    recaser = PairRecaser(tokenizer)
    for line in range(0, len(split), 1 + len(split) // _MOST_RECASED):
        yield recaser.upper(split.source[line], split.target[line])
        yield recaser.lower(split.source[line], split.target[line])


def log_upper_case(split: Split, tokenizer: Tokenizer) -> None:
    """Log how many of a split's pairs can be shown in capitals, and how much longer they get."""
    recaser, lines = PairRecaser(tokenizer), range(0, len(split), 1 + len(split) // _SAMPLE_SIZE)
    frame, sizes = split.source.side.prompt_length, []
    for line in lines:
        plain = split.source[line], split.target[line]
        if (upper := recaser.upper(*plain))[0] is not plain[0]:
            sizes.append([len(source) + len(target) - frame for source, target in (plain, upper)])
    if not sizes:
        log.info(f"--augment-case can show no sampled pair of {split.name} in capitals")
        return
    before, after = np.sum(sizes, axis=0)
    message = (
        f"--augment-case can show {len(sizes) / len(lines):.0%} of {split.name} in capitals, "
        f"which take {after / before:.1f} times the tokens"
    )
    if after > _LETTER_BY_LETTER * before and tokenizer.dictionaries:
        message += ". A sentencepiece vocabulary that is learned with the flag needs fewer."
    log.info(message)
