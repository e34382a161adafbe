"""Beam search by fairseq's rules, for a batch of sentences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipetrain import operators as ops
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.inference.probabilities import sliced_log_probs
from pipetrain.inference.sampling import Sampler
from pipetrain.runtime.decoding import Logits, Step
from pipetrain.schema import GenerationConfig

_MAX_EXPONENT = 700.0  # The largest power of e that a float holds.


class Hypothesis(NamedTuple):
    """A finished translation."""

    tokens: list[int]
    """The tokens after the prompt, with the one that ends the translation."""
    score: float
    """The sum of `log_probs`, divided by its length to the power of the length penalty."""
    log_probs: list[float]
    """Each token's log-probability, in nats."""


Rank = tuple[float, float]
"""A sort key that orders as a score does, even where the score is too large for a float."""


class BeamSearch:
    """Finds each sentence's best hypotheses, with at most `limits[i]` tokens before the end.

    `result` has them best first, and none for a sentence whose numbers are not finite. The
    sentences may try `max_cached` tokens between them. Past that, half of them are given up, and
    their result is None.

    `prompts` are the tokens that the model has read, by default the start token. With `seeds`, one
    for each sentence, the beam must be 1, and its tokens are sampled.
    """

    def __init__(
        self,
        config: GenerationConfig,
        vocabulary: Vocabulary,
        limits: Sequence[int],
        max_cached: float,
        device: str,
        seeds: Sequence[int] | None = None,
        prompts: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._limits, self._max_cached, count = limits, max_cached, len(limits)
        self._sampler = None if seeds is None else Sampler(config, seeds)
        self.result: list[list[Hypothesis] | None] = [[] for _ in limits]
        self._finished_ranks: list[list[Rank]] = [[] for _ in limits]
        self._active = list(range(count))
        self._active_on_device = torch.arange(count, device=device)
        self._generated = 0
        """How many tokens every hypothesis has after its prompt."""

        prompts = prompts or [[vocabulary.start]] * count
        self._prompt_width = max(map(len, prompts))
        left_padded = [[*[-1] * (self._prompt_width - len(p)), *p] for p in prompts]
        self._history = torch.tensor(left_padded, device=device)  # [B * K, T], prompt and tokens
        self._positions = torch.tensor([len(p) - 1 for p in prompts], device=device)  # [B * K]
        self._scores = torch.zeros(count, 1, device=device)  # [B, K]
        self._cumulative = torch.zeros(count, 1, device=device)  # [B * K, T], up to each token

    def advance(self, logits: Logits) -> Step | None:
        """Extend the hypotheses by one token. Return their step, or None if all have finished."""
        beam = self._config.beam
        # Each hypothesis may end with any end token here, and a beam of others must remain.
        count = (1 + len(self._vocabulary.ends)) * beam
        scores, parents, tokens = self._candidates(logits, count)
        is_end = self._is_end(tokens)
        ended = (is_end & scores.isfinite())[:, :beam].nonzero().unbind(1)
        self._finish(ended[0], scores[ended], parents[ended], tokens[ended])
        scores = scores.masked_fill(is_end & ~scores.isnan(), -torch.inf)
        if not (rows := self._unfinished_rows(scores.amax(1).tolist())):
            return None
        best = is_end.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        return self._extend(rows, *(t.gather(1, best) for t in (scores, parents, tokens)))

    def _candidates(self, logits: Logits, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best continuations' scores, parents and tokens, each [B, count]."""
        (sentences, beam), device = self._scores.shape, self._scores.device
        vocab, temperature, best = self._vocabulary.target.size, self._config.temperature, []
        for rows, log_probs in sliced_log_probs(logits, self._scores, vocab, temperature):
            self._constrain(log_probs, rows)
            if self._sampler:
                sampled = self._sampler.sample(log_probs[:, 0], self._active[rows])
                best.append((log_probs[:, 0].gather(1, sampled) + self._scores[rows], sampled))
            else:
                top = min(count, beam * vocab)
                best.append(ops.top_candidates(log_probs, self._scores[rows], top))
        scores, indices = map(torch.cat, zip(*best, strict=True))
        first_parents = torch.arange(sentences, device=device)[:, None] * beam
        return scores, first_parents + indices // vocab, indices % vocab

    def _constrain(self, log_probs: Tensor, rows: slice) -> None:
        """Rule out the tokens that may not come next. `log_probs` is [rows, K, vocab]."""
        ends, at_limit = list(self._vocabulary.ends), self._rows_at_limit(rows)
        log_probs[:, :, self._vocabulary.pad] = -torch.inf
        if at_limit:
            only_ends = torch.full_like(log_probs[at_limit], -torch.inf)
            only_ends[:, :, ends] = log_probs[at_limit][:, :, ends]
        self._apply_penalties(log_probs, rows)
        if at_limit:
            log_probs[at_limit] = only_ends

    def _apply_penalties(self, log_probs: Tensor, rows: slice) -> None:
        """Apply --unkpen, --min-len and --no-repeat-ngram-size."""
        if self._config.unkpen:
            log_probs[:, :, self._vocabulary.unknown] -= self._config.unkpen
        if self._generated < self._config.min_len:
            for end in self._vocabulary.ends:
                log_probs[:, :, end] = -torch.inf
        size, beam = self._config.no_repeat_ngram_size, log_probs.shape[1]
        if 0 < size <= (length := self._history.shape[1]):
            history = self._history[rows.start * beam : rows.stop * beam]
            ngrams, latest = history.unfold(1, size, 1), history[:, length + 1 - size :]
            repeats = (ngrams[:, :, :-1] == latest[:, None]).all(2) & (ngrams[:, :, 0] >= 0)
            hypotheses, starts = repeats.nonzero().unbind(1)
            log_probs.flatten(0, 1)[hypotheses, ngrams[hypotheses, starts, -1]] = -torch.inf

    def _rows_at_limit(self, rows: slice) -> list[int]:
        """Return the sentences that have reached their length limit, counted within `rows`."""
        sentences = enumerate(self._active[rows])
        return [row for row, sentence in sentences if self._generated >= self._limits[sentence]]

    def _is_end(self, tokens: Tensor) -> Tensor:
        """Return which candidates finish their hypothesis."""
        first, *others = self._vocabulary.ends
        is_end = tokens == first
        for end in others:
            is_end |= tokens == end
        return is_end

    def _may_improve(self, sentence: int, best_running: float) -> bool:
        """Return whether to go on with a sentence whose best unfinished score is this."""
        return self._accepts_more(sentence)

    def _accepts_more(self, sentence: int) -> bool:
        """Return whether another finished hypothesis counts. In fairseq only the first few do."""
        return len(self._finished_ranks[sentence]) < self._config.beam

    def _finish(self, rows: Tensor, scores: Tensor, parents: Tensor, tokens: Tensor) -> None:
        """Put the candidates that have ended into their sentences' results."""
        if not len(rows):
            return
        for row, total, hypothesis, log_probs in zip(
            rows.tolist(),
            scores.tolist(),
            torch.cat([self._history[parents, self._prompt_width :], tokens[:, None]], 1).tolist(),
            self._cumulative[parents].diff(append=scores[:, None]).tolist(),
            strict=True,
        ):
            sentence, rank = self._active[row], self._rank(total, self._generated + 1)
            if self._accepts_more(sentence):
                best, ranks = self.result[sentence] or [], self._finished_ranks[sentence]
                score = rank[0] * math.exp(min(rank[0] * rank[1], _MAX_EXPONENT))
                index = sum(other >= rank for other in ranks)
                best.insert(index, Hypothesis(hypothesis, score, log_probs))
                self.result[sentence] = best[: self._config.nbest]
                ranks.append(rank)

    def _rank(self, total: float, length: int) -> Rank:
        """Return the sign of `total / length**lenpen`, and its logarithm with that sign."""
        if not total:
            return 0.0, 0.0
        sign = math.copysign(1, total)
        return sign, sign * (math.log(abs(total)) - self._config.lenpen * math.log(length))

    def _unfinished_rows(self, best_running: list[float]) -> list[int]:
        """Return the rows of the sentences that go on, and give up those that do not fit."""
        rows = []
        for row, (sentence, best) in enumerate(zip(self._active, best_running, strict=True)):
            if math.isnan(best):  # torch ranks NaN above every number, so none is missed.
                self.result[sentence] = []
            elif self._generated < self._limits[sentence] and self._may_improve(sentence, best):
                rows.append(row)
        cached = len(rows) * self._config.beam * (self._generated + 2)
        if len(rows) > 1 and cached > self._max_cached:
            for row in rows[len(rows) // 2 :]:
                self.result[self._active[row]] = None
            return rows[: len(rows) // 2]
        return rows

    def _extend(self, rows: list[int], scores: Tensor, parents: Tensor, tokens: Tensor) -> Step:
        """Make the chosen candidates, [B, K] each, the hypotheses of the sentences in `rows`."""
        if len(rows) < len(self._active):
            kept = torch.tensor(rows, device=scores.device)
            self._active = [self._active[row] for row in rows]
            self._active_on_device = self._active_on_device[kept]
            scores, parents, tokens = scores[kept], parents[kept], tokens[kept]
        parents, tokens = parents.flatten(), tokens.flatten()
        self._history = torch.cat([self._history[parents], tokens[:, None]], dim=1)
        self._cumulative = torch.cat([self._cumulative[parents], scores.view(-1, 1)], dim=1)
        self._scores, self._positions = scores, self._positions[parents] + 1
        self._generated += 1
        return Step(
            tokens, parents, self._positions, self._active_on_device, self._history.shape[1]
        )
