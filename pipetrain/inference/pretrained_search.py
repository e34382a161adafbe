"""Beam search by the rules of `transformers`, where they differ from fairseq's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.inference.beam import BeamSearch
from pipetrain.schema import GenerationConfig
from pipetrain.schema.origin import HuggingFaceDetails


class PretrainedSearch(BeamSearch):
    """A search whose limits count the end token, and may cut a hypothesis off without one.

    A sentence goes on after a beam's worth of hypotheses have ended, for as long as a better one
    seems possible, unless the model asks for early stopping.
    """

    def __init__(
        self,
        rules: HuggingFaceDetails,
        config: GenerationConfig,
        vocabulary: Vocabulary,
        limits: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        limits = [max(0, limit - 1) for limit in limits]
        super().__init__(config, vocabulary, limits, *args, **kwargs)
        self._rules = rules

    @cached_property
    def _banned(self) -> Tensor:
        return self._indices(self._rules.banned)

    def _has_constraints(self, rows: slice) -> bool:
        return self._generated == 0 or self._rules.renormalizes or super()._has_constraints(rows)

    def _constrain(self, log_probs: Tensor, rows: slice) -> None:
        """Also ban the model's banned tokens, and force its first and last token."""
        rules, vocabulary = self._rules, self._vocabulary
        self._apply_penalties(log_probs, rows)
        if rules.banned:
            log_probs.index_fill_(2, self._banned, -torch.inf)
        if self._generated == 0 and vocabulary.first is not None:
            log_probs.fill_(-torch.inf)[:, :, vocabulary.first].zero_()
        if rules.forces_end and (at_limit := self._rows_at_limit(rows)):
            sentences = self._indices(at_limit)
            log_probs.index_fill_(0, sentences, -torch.inf)
            log_probs[:, :, vocabulary.end].index_fill_(0, sentences, 0)
        if rules.renormalizes:
            log_probs.sub_(log_probs.logsumexp(2, keepdim=True))

    def _is_end(self, tokens: np.ndarray) -> np.ndarray:
        """Count any token as the end of a hypothesis that has reached its limit."""
        is_end = super()._is_end(tokens)
        if at_limit := self._rows_at_limit(slice(None)):
            is_end[at_limit] = True
        return is_end

    def _accepts_more(self, sentence: int) -> bool:
        return True

    def _may_improve(self, sentence: int, best_running: float) -> bool:
        """Apply the model's `early_stopping` rule."""
        beam, lenpen, stopping = self._config.beam, self._config.lenpen, self._rules.early_stopping
        if len(ranks := self._finished_ranks[sentence]) < beam:
            return True
        if stopping == "true" or beam == 1:
            return False
        last = self._limits[sentence] if stopping == "never" and lenpen > 0 else self._generated
        return self._rank(best_running, last + 1) > sorted(ranks)[-beam]
