"""Beam search by fairseq's rules, for a batch of sentences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.inference.probabilities import log_probs_in_runs, top_sums
from pipetrain.inference.sampling import Sampler
from pipetrain.runtime.decoding import Logits, Step
from pipetrain.schema import GenerationConfig

_LARGEST_POWER = 700.0  # Of e, that a float holds.
_WIDEST_MASKED_BEAM = 32  # The mask of ancestors grows as the square of the beam.


class Hypothesis(NamedTuple):
    tokens: list[int]
    """With the token that ends it."""
    score: float
    """The sum of `log_probs`, divided by its length to the power of the length penalty."""
    log_probs: list[float]
    """Of each token, in nats."""


Rank = tuple[float, float]
"""It orders as a score does, but holds one that a float cannot."""


class BeamSearch:
    """Each sentence's best hypotheses, in order, with at most `limits[i]` tokens before the end.

    A sentence has none if the model's numbers are not finite. The sentences may try `room` tokens
    between them, which bounds the caches. Past that, half of them are given up, and their result
    is None.

    With `seeds`, one for each sentence, the beam must be 1, and its tokens are drawn.
    """

    def __init__(
        self,
        config: GenerationConfig,
        vocabulary: Vocabulary,
        limits: Sequence[int],
        room: float,
        device: str,
        seeds: Sequence[int] | None = None,
    ) -> None:
        self._config, self._vocabulary, self._limits, self._room = config, vocabulary, limits, room
        count = len(limits)
        self._sampler = None if seeds is None else Sampler(config, seeds)
        self.result: list[list[Hypothesis] | None] = [[] for _ in limits]
        self._finished: list[list[Rank]] = [[] for _ in limits]
        self._active = list(range(count))
        self._prefixes = torch.full((count, 1), vocabulary.start, device=device)  # [B * K, T]
        self._scores = torch.zeros(count, 1, device=device)  # [B, K]
        self._totals = torch.zeros(count, 1, device=device)  # [B * K, T], up to each token
        self._ancestors: Tensor | None = None
        if config.beam <= _WIDEST_MASKED_BEAM:
            self._ancestors = torch.ones(count, 1, 1, dtype=torch.bool, device=device)
        self._positions = torch.zeros(1, dtype=torch.long, device=device)

    @property
    def _position(self) -> int:
        return self._prefixes.shape[1] - 1

    def first(self) -> Step:
        rows = torch.arange(len(self._active), device=self._scores.device)
        return Step(0, self._prefixes[:, 0], rows, self._ancestors, self._positions, None)

    def advance(self, logits: Logits) -> Step | None:
        beam = self._config.beam
        # Twice the beam, as up to half of the candidates may end here.
        scores, parents, tokens = self._candidates(logits, 2 * beam)
        ends = self._ends(tokens)
        where = (ends & scores.isfinite())[:, :beam].nonzero().unbind(1)
        self._finish(where[0], scores[where], parents[where], tokens[where])
        scores = scores.masked_fill(ends & ~scores.isnan(), -torch.inf)
        if not (rows := self._going_on(scores.amax(1).tolist())):
            return None
        best = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        return self._extend(rows, *(t.gather(1, best) for t in (scores, parents, tokens)))

    def _candidates(self, logits: Logits, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Their scores, the rows that they extend and their tokens, best first: [B, count] each."""
        (sentences, width), device = self._scores.shape, self._scores.device
        vocab, temperature, found = self._vocabulary.target.size, self._config.temperature, []
        for own, log_probs in log_probs_in_runs(logits, self._scores, vocab, temperature):
            self._constrain(log_probs, own)
            if self._sampler:
                drawn = self._sampler.draw(log_probs[:, 0], self._active[own])
                found.append((log_probs[:, 0].gather(1, drawn) + self._scores[own], drawn))
            else:
                found.append(top_sums(log_probs, self._scores[own], min(count, width * vocab)))
        scores, places = map(torch.cat, zip(*found, strict=True))
        first_rows = torch.arange(sentences, device=device)[:, None] * width
        return scores, first_rows + places // vocab, places % vocab

    def _constrain(self, log_probs: Tensor, own: slice) -> None:
        """`log_probs` is [sentences, K, vocab], for the sentences in the rows `own`."""
        end, full = self._vocabulary.end, self._at_limit(own)
        log_probs[:, :, self._vocabulary.pad] = -torch.inf
        ending = log_probs[full, :, end]
        self._discourage(log_probs, own)
        if self._position < self._config.min_len:
            log_probs[:, :, end] = -torch.inf
        if full:
            log_probs[full] = -torch.inf
            log_probs[full, :, end] = ending

    def _discourage(self, log_probs: Tensor, own: slice) -> None:
        """The unknown token, and any that would repeat an n-gram."""
        if self._config.unkpen:
            log_probs[:, :, self._vocabulary.unknown] -= self._config.unkpen
        size, width = self._config.no_repeat_ngram_size, log_probs.shape[1]
        if 0 < size <= self._position + 1:
            prefixes = self._prefixes[own.start * width : own.stop * width]
            grams, latest = prefixes.unfold(1, size, 1), prefixes[:, self._position + 2 - size :]
            rows, places = (grams[:, :, :-1] == latest[:, None]).all(2).nonzero().unbind(1)
            log_probs.flatten(0, 1)[rows, grams[rows, places, -1]] = -torch.inf

    def _at_limit(self, own: slice) -> list[int]:
        """Counted within the rows `own`."""
        return [r for r, s in enumerate(self._active[own]) if self._position >= self._limits[s]]

    def _ends(self, tokens: Tensor) -> Tensor:
        return tokens == self._vocabulary.end

    def _may_improve(self, sentence: int, best_running: float) -> bool:
        return self._has_room(sentence)

    def _has_room(self, sentence: int) -> bool:
        """For one more finished hypothesis, even one that is better than an earlier."""
        return len(self._finished[sentence]) < self._config.beam

    def _finish(self, rows: Tensor, scores: Tensor, parents: Tensor, tokens: Tensor) -> None:
        if not len(rows):
            return
        for row, total, hypothesis, log_probs in zip(
            rows.tolist(),
            scores.tolist(),
            torch.cat([self._prefixes[parents, 1:], tokens[:, None]], dim=1).tolist(),
            self._totals[parents].diff(append=scores[:, None]).tolist(),
            strict=True,
        ):
            sentence, rank = self._active[row], self._rank(total, self._position + 1)
            if self._has_room(sentence):
                best, others = self.result[sentence] or [], self._finished[sentence]
                score = rank[0] * math.exp(min(rank[0] * rank[1], _LARGEST_POWER))
                place = sum(other >= rank for other in others)
                best.insert(place, Hypothesis(hypothesis, score, log_probs))
                self.result[sentence] = best[: self._config.nbest]
                others.append(rank)

    def _rank(self, total: float, length: int) -> Rank:
        """Of `total / length**lenpen`: its sign, and its logarithm with that sign."""
        if not total:
            return 0.0, 0.0
        sign = math.copysign(1, total)
        return sign, sign * (math.log(abs(total)) - self._config.lenpen * math.log(length))

    def _going_on(self, best_running: list[float]) -> list[int]:
        beam, position = self._config.beam, self._position
        rows = []
        for row, (sentence, best) in enumerate(zip(self._active, best_running, strict=True)):
            if math.isnan(best):  # torch puts it above every number, so none is missed.
                self.result[sentence] = []
            elif position < self._limits[sentence] and self._may_improve(sentence, best):
                rows.append(row)
        if len(rows) > 1 and len(rows) * beam * (position + 2) > self._room:
            for row in rows[len(rows) // 2 :]:
                self.result[self._active[row]] = None
            return rows[: len(rows) // 2]
        return rows

    def _extend(self, rows: list[int], scores: Tensor, parents: Tensor, tokens: Tensor) -> Step:
        device, moves = scores.device, None
        if len(rows) < len(self._active):
            # The last sentences take the free places, so that most of each cache stays put.
            free = sorted(set(range(len(rows))) - set(rows))
            last = rows[len(rows) - len(free) :]
            moved = dict(zip(free, last, strict=True))
            order = [moved.get(row, row) for row in range(len(rows))]
            moves = torch.tensor([free, last], device=device) if free else None
            self._active = [self._active[row] for row in order]
            kept = torch.tensor(order, device=device)
            scores, parents, tokens = scores[kept], parents[kept], tokens[kept]
        sentences, width = scores.shape
        if self._ancestors is not None:
            itself = torch.eye(width, dtype=torch.bool, device=device).expand(sentences, -1, -1)
            self._ancestors = torch.cat([self._ancestors.flatten(0, 1)[parents], itself], dim=2)
        self._prefixes = torch.cat([self._prefixes[parents.flatten()], tokens.view(-1, 1)], dim=1)
        self._totals = torch.cat([self._totals[parents.flatten()], scores.view(-1, 1)], dim=1)
        added = 1 if self._ancestors is None else width
        self._positions = torch.cat([self._positions, tokens.new_full((added,), self._position)])
        self._scores = scores
        return Step(
            self._position,
            tokens.flatten(),
            parents.flatten(),
            self._ancestors,
            self._positions,
            moves,
            width,
        )
