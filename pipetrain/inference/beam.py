"""Beam search by fairseq's rules, for a batch of sentences.

The device finds each sentence's best candidates, and the host keeps the hypotheses. Fetching those
candidates is a step's only wait for the device.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain import operators as ops
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.inference.probabilities import sliced_logits, to_log_probs
from pipetrain.inference.sampling import Sampler
from pipetrain.runtime.decoding import Choice, Logits
from pipetrain.runtime.transfers import to_device, to_host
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
        self._config, self._vocabulary, self._device = config, vocabulary, device
        self._limits, self._max_cached, count = limits, max_cached, len(limits)
        self._sampler = None if seeds is None else Sampler(config, seeds)
        self.result: list[list[Hypothesis] | None] = [[] for _ in limits]
        self._finished_ranks: list[list[Rank]] = [[] for _ in limits]
        self._active, self._lowest_limit = list(range(count)), min(limits, default=0)
        self._generated = 0
        """How many tokens every hypothesis has after its prompt."""

        prompts = prompts or [[vocabulary.start]] * count
        self._prompt_width = max(map(len, prompts))
        left_padded = [[*[-1] * (self._prompt_width - len(p)), *p] for p in prompts]
        self._history = np.array(left_padded, np.int64)  # [B * K, T], the prompt and the tokens
        self._positions = np.array([len(prompt) - 1 for prompt in prompts], np.int64)  # [B * K]
        self._scores = np.zeros((count, 1), np.float32)  # [B, K]
        self._cumulative = np.zeros((count, 1), np.float32)  # [B * K, T], up to each token

    @cached_property
    def _banned(self) -> Tensor:
        """The tokens that may never come next."""
        return self._indices([self._vocabulary.pad])

    def advance(self, logits: Logits) -> Choice | None:
        """Extend the hypotheses by one token. Return those tokens, or None if all have finished."""
        beam = self._config.beam
        # Each hypothesis may end with any end token here, and a beam of others must remain.
        count = (1 + len(self._vocabulary.ends)) * beam
        scores, parents, tokens = self._candidates(logits, count)
        is_end = self._is_end(tokens)
        ended = (is_end & np.isfinite(scores))[:, :beam].nonzero()
        self._finish(ended[0], scores[ended], parents[ended], tokens[ended])
        scores[is_end & ~np.isnan(scores)] = -np.inf
        if not (rows := self._unfinished_rows(scores.max(1).tolist())):
            return None
        self._active = [self._active[row] for row in rows]
        best = np.array(rows)[:, None], is_end[rows].argsort(axis=1, kind="stable")[:, :beam]
        return self._extend(scores[best], parents[best].ravel(), tokens[best].ravel())

    def _candidates(self, logits: Logits, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the best continuations' scores, parents and tokens, each [B, count]."""
        (sentences, beam), so_far = self._scores.shape, to_device(self._scores, self._device)
        vocab, temperature = self._vocabulary.target.size, self._config.temperature
        best: list[Tensor] = []
        # As in transformers, one hypothesis has its logits penalised, and a beam its log-probs.
        penalizes = self._config.repetition_penalty != 1
        if penalizes and self._config.beam == 1:
            logits, penalizes = partial(self._penalized_logits, logits), False
        count = min(count, beam * vocab)
        for rows, values in sliced_logits(logits, so_far, vocab, temperature):
            if values.is_cpu and values.dim() == 2 and not self._has_constraints(rows):
                by_sentence = values.view(-1, beam, vocab)
                best += ops.top_continuations(by_sentence, so_far[rows], self._banned, count)
                continue
            log_probs = to_log_probs(values).view(-1, beam, vocab)
            if penalizes:
                hypotheses = slice(rows.start * beam, rows.stop * beam)
                self._penalize_repetition(log_probs.view(-1, vocab), hypotheses)
            self._constrain(log_probs, rows)
            if self._sampler:
                sampled = self._sampler.sample(log_probs[:, 0], self._active[rows])
                best += log_probs[:, 0].gather(1, sampled) + so_far[rows], sampled
            else:
                best += ops.top_candidates(log_probs, so_far[rows], count)
        arrays = to_host(*best)
        scores, indices = np.concatenate(arrays[::2]), np.concatenate(arrays[1::2])
        return scores, np.arange(sentences)[:, None] * beam + indices // vocab, indices % vocab

    def _penalized_logits(self, logits: Logits, hypotheses: slice) -> Tensor:
        values = logits(hypotheses).float()
        self._penalize_repetition(values, hypotheses)
        return values

    def _penalize_repetition(self, scores: Tensor, hypotheses: slice) -> None:
        """Apply --repetition-penalty in place. `scores` is [..., hypotheses, vocab]."""
        history, penalty = self._history[hypotheses], self._config.repetition_penalty
        tokens = self._indices(np.where(history < 0, history[:, -1:], history))  # No padding.
        tokens = tokens.expand(*scores.shape[:-1], -1)
        seen = scores.gather(-1, tokens)
        scores.scatter_(-1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))

    def _has_constraints(self, rows: slice) -> bool:
        """Return whether this step does more than take the best tokens that are not banned."""
        config = self._config
        return bool(
            self._sampler
            or config.repetition_penalty != 1
            or config.unkpen
            or config.no_repeat_ngram_size
            or self._generated < config.min_len
            or self._rows_at_limit(rows)
        )

    def _constrain(self, log_probs: Tensor, rows: slice) -> None:
        """Rule out the tokens that may not come next. `log_probs` is [rows, K, vocab].

        A step may skip this, unless `_has_constraints` is true.
        """
        log_probs[:, :, self._vocabulary.pad].fill_(-torch.inf)
        if not (at_limit := self._rows_at_limit(rows)):
            self._apply_penalties(log_probs, rows)
            return
        sentences, ends = self._indices(at_limit), self._indices(self._vocabulary.ends)
        only_ends = log_probs[sentences[:, None], :, ends]
        self._apply_penalties(log_probs, rows)
        log_probs.index_fill_(0, sentences, -torch.inf)
        log_probs[sentences[:, None], :, ends] = only_ends

    def _apply_penalties(self, log_probs: Tensor, rows: slice) -> None:
        """Apply --unkpen, --min-len and --no-repeat-ngram-size."""
        if self._config.unkpen and self._vocabulary.unknown is not None:
            log_probs[:, :, self._vocabulary.unknown].sub_(self._config.unkpen)
        if self._generated < self._config.min_len:
            for end in self._vocabulary.ends:
                log_probs[:, :, end].fill_(-torch.inf)
        size, beam = self._config.no_repeat_ngram_size, log_probs.shape[1]
        if 0 < size <= self._history.shape[1]:
            history = self._history[rows.start * beam : rows.stop * beam]
            hypotheses, tokens = _repeating_tokens(history, size)
            if len(tokens):
                banned = self._indices(hypotheses * log_probs.shape[2] + tokens)
                log_probs.view(-1).index_fill_(0, banned, -torch.inf)

    def _indices(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        """Return indices on the device. To index with a list would make the host wait."""
        return to_device(np.asarray(numbers, np.int64), self._device)

    def _rows_at_limit(self, rows: slice) -> list[int]:
        """Return the sentences that have reached their length limit, counted within `rows`."""
        if self._generated < self._lowest_limit:
            return []
        sentences = enumerate(self._active[rows])
        return [row for row, sentence in sentences if self._generated >= self._limits[sentence]]

    def _is_end(self, tokens: np.ndarray) -> np.ndarray:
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

    def _finish(
        self, rows: np.ndarray, scores: np.ndarray, parents: np.ndarray, tokens: np.ndarray
    ) -> None:
        """Put the candidates that have ended into their sentences' results."""
        if not len(rows):
            return
        hypotheses = np.column_stack([self._history[parents, self._prompt_width :], tokens])
        log_probs = np.diff(self._cumulative[parents], append=scores[:, None])
        for n, (row, total) in enumerate(zip(rows.tolist(), scores.tolist(), strict=True)):
            if not self._accepts_more(sentence := self._active[row]):
                continue
            rank, ranks = self._rank(total, self._generated + 1), self._finished_ranks[sentence]
            index = sum(other >= rank for other in ranks)
            ranks.append(rank)
            if index < self._config.nbest:
                score = rank[0] * math.exp(min(rank[0] * rank[1], _MAX_EXPONENT))
                best = self.result[sentence] or []
                best.insert(index, Hypothesis(hypotheses[n].tolist(), score, log_probs[n].tolist()))
                self.result[sentence] = best[: self._config.nbest]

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

    def _extend(self, scores: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> Choice:
        """Make the chosen candidates the hypotheses. `scores` is [B, K], and the others [B * K]."""
        self._history = np.column_stack([self._history[parents], tokens])
        self._cumulative = np.column_stack([self._cumulative[parents], scores.ravel()])
        self._scores, self._positions = scores, self._positions[parents] + 1
        self._generated += 1
        return Choice(tokens, parents, self._positions, np.array(self._active, np.int64))


def _repeating_tokens(history: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hypothesis and next token that would repeat an n-gram. -1 is padding."""
    ngrams = history.shape[1] - size + 1
    repeats = history[:, :ngrams] >= 0
    for offset in range(size - 1):
        repeats &= history[:, offset : offset + ngrams] == history[:, ngrams + offset, None]
    hypotheses, starts = repeats.nonzero()
    return hypotheses, history[hypotheses, starts + size - 1]
