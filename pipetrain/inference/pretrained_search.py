"""Beam search by the rules of `transformers`, where they differ from fairseq's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.inference.beam import BeamSearch
from pipetrain.schema import GenerationConfig
from pipetrain.schema.pretrained import Pretrained


class PretrainedSearch(BeamSearch):
    """A limit counts the end token, and a hypothesis that reaches it may do without one.

    A sentence goes on after a beam's worth of hypotheses have ended, for as long as a better one
    seems possible, unless the model asks for early stopping.
    """

    def __init__(
        self,
        rules: Pretrained,
        config: GenerationConfig,
        vocabulary: Vocabulary,
        limits: Sequence[int],
        room: float,
        device: str,
        seeds: Sequence[int] | None = None,
    ) -> None:
        limits = [max(0, limit - 1) for limit in limits]
        super().__init__(config, vocabulary, limits, room, device, seeds)
        self._rules = rules

    def _constrain(self, log_probs: Tensor, own: slice) -> None:
        rules, vocabulary, position = self._rules, self._vocabulary, self._position
        self._discourage(log_probs, own)
        if position < self._config.min_len:
            log_probs[:, :, vocabulary.end] = -torch.inf
        if rules.banned:
            log_probs[:, :, rules.banned] = -torch.inf
        if position == 0 and vocabulary.first is not None:
            log_probs.fill_(-torch.inf)[:, :, vocabulary.first] = 0
        if rules.forces_end and (full := self._at_limit(own)):
            log_probs[full] = -torch.inf
            log_probs[full, :, vocabulary.end] = 0
        if rules.renormalizes:
            log_probs.sub_(log_probs.logsumexp(2, keepdim=True))

    def _ends(self, tokens: Tensor) -> Tensor:
        ends = super()._ends(tokens)
        if full := self._at_limit(slice(None)):
            ends[full] = True
        return ends

    def _has_room(self, sentence: int) -> bool:
        return True

    def _may_improve(self, sentence: int, best_running: float) -> bool:
        beam, lenpen, stopping = self._config.beam, self._config.lenpen, self._rules.early_stopping
        if len(finished := self._finished[sentence]) < beam:
            return True
        if stopping == "true" or beam == 1:
            return False
        last = self._limits[sentence] if stopping == "never" and lenpen > 0 else self._position
        return self._rank(best_running, last + 1) > sorted(finished)[-beam]
