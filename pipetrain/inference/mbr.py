"""Minimum Bayes risk decoding: ranks a sentence's samples by their chrF against the others."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from fastchrf import pairwise_chrf

from pipetrain.inference.beam import Hypothesis
from pipetrain.models.task import Task


class MbrRanker:
    """Chooses among a sentence's samples by their detokenised text."""

    def __init__(self, task: Task) -> None:
        tokenizer, generation = task.tokenizer, task.config.generation
        # Subwords are joined even where the output keeps them apart.
        remove_bpe = generation.remove_bpe or tokenizer.subword_mark
        self._decode = partial(tokenizer.decode, remove_bpe=remove_bpe, detok=generation.detok)
        self._nbest = generation.nbest

    def best(self, samples: Sequence[Hypothesis]) -> list[Hypothesis]:
        """Return up to --nbest samples with different texts, from the one that agrees most."""
        decode = cache(self._decode)
        texts = [decode(tuple(sample.tokens)) for sample in samples]
        return [samples[texts.index(text)] for text in rank_by_agreement(texts)[: self._nbest]]


def rank_by_agreement(texts: Sequence[str]) -> list[str]:
    """Return each text once, by its total chrF against the others. Ties keep their order.

    A text that occurs several times counts as so many references, but is compared only once.
    """
    counts = Counter(texts)
    distinct = list(counts)
    if len(distinct) < 2:
        return distinct
    chrf = _chrf_matrix(distinct)
    totals = (chrf * list(counts.values())).sum(1) - chrf.diagonal()
    return [distinct[index] for index in np.argsort(-totals, kind="stable")]


def _chrf_matrix(texts: list[str]) -> np.ndarray:
    """Return the chrF of each text against each, as [hypothesis, reference]."""
    if _process_with_threads() == os.getpid():
        return np.array(pairwise_chrf([texts], [texts])[0])
    # A forked child would wait for ever for its parent's threads. One pair needs none.
    return np.array(
        [[pairwise_chrf([[one]], [[other]])[0][0][0] for other in texts] for one in texts]
    )


@cache
def _process_with_threads() -> int:
    """Return the first process to ask, in which fastchrf starts its pool of threads."""
    return os.getpid()
