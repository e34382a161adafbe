"""Puts a language tag before prepared sentences as they are read, so the files stay the same."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.tokenizers.interface import Tokenizer


class TaggedSentences(Sentences):
    """The sentences of `plain`, each after the token `tag`. A blank one stays blank, as in text."""

    def __init__(self, plain: Sentences, tag: int) -> None:
        self.plain, self.side, self._tag = plain, plain.side, tag
        self._has_text = plain.sizes > plain.side.empty_length
        self.sizes = plain.sizes + self._has_text

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        ids = self.plain[index]
        return np.concatenate([[self._tag], ids]) if self._has_text[index] else ids

    def __reduce__(self) -> tuple[Any, ...]:
        return TaggedSentences, (self.plain, self._tag)

    def load_into_memory(self) -> None:
        self.plain.load_into_memory()

    def blocks(self) -> Iterator[np.ndarray]:
        starts = (np.cumsum(self.plain.sizes) - self.plain.sizes)[self._has_text]
        offset = 0
        for block in self.plain.blocks():
            first, stop = starts.searchsorted([offset, offset + len(block)])
            yield np.insert(block.astype(np.int64), starts[first:stop] - offset, self._tag)
            offset += len(block)

    def token_before_end(self, distances: np.ndarray) -> np.ndarray:
        is_tag = self._has_text & (distances >= self.plain.sizes)
        return np.where(is_tag, self._tag, self.plain.token_before_end(distances))


def with_tag(sources: Sentences, tokenizer: Tokenizer) -> Sentences:
    """Return prepared sources with the tokenizer's language tag, if it has one."""
    if not tokenizer.tag:
        return sources
    return TaggedSentences(sources, int(tokenizer.encode_source("a")[0]))


def without_tag(sources: Sentences) -> Sentences:
    """Undo `with_tag`."""
    return sources.plain if isinstance(sources, TaggedSentences) else sources
