"""Beam search by fairseq's rules, for a batch of sentences."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pipetrain.data.dictionary import EOS, PAD, UNK
from pipetrain.schema import GenerationConfig


class Decoder(Protocol):
    """A model that has read B sentences. Its rows are K hypotheses for each; K starts as 1."""

    device: torch.device

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and give the next token's logits: [B * K, vocab]."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on with these rows, and with only these sentences if some have finished."""


class Hypothesis(NamedTuple):
    tokens: list[int]
    """Ending in EOS."""
    score: float


def beam_search(
    decoder: Decoder, limits: Sequence[int], config: GenerationConfig
) -> list[Hypothesis]:
    """The best hypothesis of each sentence, with at most `limits[i]` tokens before its EOS."""
    device, beam = decoder.device, config.beam
    best = [Hypothesis([EOS], -float("inf"))] * len(limits)
    finished = [0] * len(limits)
    active = list(range(len(limits)))
    prefixes = torch.full((len(active), 1), EOS, device=device)  # [B * K, step + 1]
    scores = torch.zeros(len(active), 1, device=device)  # [B, K]

    for step in range(max(limits) + 1):
        log_probs = decoder.step(prefixes[:, -1]).log_softmax(1, dtype=torch.float32)
        log_probs = log_probs.view(*scores.shape, -1)
        _constrain(log_probs, step, [limits[sentence] for sentence in active], config)
        # Twice the beam, as up to half of the candidates may end here.
        scores, parents, tokens = _best_candidates(log_probs, scores, 2 * beam)
        del log_probs  # The largest tensor by far; the next step can then reuse its memory.

        ends = tokens == EOS
        finishing = (ends & scores.isfinite())[:, :beam].nonzero()
        where = finishing.unbind(1)
        for row, score, prefix in zip(
            where[0].tolist(),
            (scores[where] / (step + 1) ** config.lenpen).tolist(),
            prefixes[parents[where], 1:].tolist(),
            strict=True,
        ):
            sentence = active[row]
            finished[sentence] += 1
            if score > best[sentence].score:
                best[sentence] = Hypothesis([*prefix, EOS], score)

        rows = [row for row, s in enumerate(active) if finished[s] < beam and step < limits[s]]
        if not rows:
            break
        scores = scores.masked_fill(ends, -torch.inf)
        going_on = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        scores, parents, tokens = (t.gather(1, going_on) for t in (scores, parents, tokens))
        kept = None
        if len(rows) < len(active):
            active = [active[row] for row in rows]
            kept = torch.tensor(rows, device=device)
            scores, parents, tokens = scores[kept], parents[kept], tokens[kept]
        prefixes = torch.cat([prefixes[parents.flatten()], tokens.view(-1, 1)], dim=1)
        decoder.select(parents.flatten(), kept)
    return best


def _constrain(log_probs: Tensor, step: int, limits: list[int], config: GenerationConfig) -> None:
    log_probs[:, :, PAD] = -torch.inf
    if config.unkpen:
        log_probs[:, :, UNK] -= config.unkpen
    if full := [row for row, limit in enumerate(limits) if step >= limit]:
        log_probs[full, :, :EOS] = -torch.inf
        log_probs[full, :, EOS + 1 :] = -torch.inf
    if step < config.min_len:
        log_probs[[row for row, limit in enumerate(limits) if step < limit], :, EOS] = -torch.inf


def _best_candidates(
    log_probs: Tensor, scores: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Their scores, the rows that they extend and their tokens, best first: [B, count] each."""
    sentences, width, vocab = log_probs.shape
    totals = log_probs.add_(scores[:, :, None]).view(sentences, -1)
    scores, places = _top(totals, min(count, width * vocab))
    first_rows = torch.arange(sentences, device=places.device)[:, None] * width
    # A diverged model's NaN would otherwise beat every number.
    return (
        scores.nan_to_num_(-torch.inf, None, -torch.inf),
        first_rows + places // vocab,
        places % vocab,
    )


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows. It is slow, so a quick maximum first finds the groups worth searching."""
    rows, length = values.shape
    size = next(size for size in (64, 32, 16, 8, 1) if length % size == 0)
    if size == 1 or length < 4 * size * count:
        return values.topk(count)
    groups = values.view(rows, size, -1)  # A group is a column, so the maximum is vectorised.
    chosen = groups.amax(1).topk(count).indices
    best, places = groups.gather(2, chosen[:, None].expand(-1, size, -1)).flatten(1).topk(count)
    return best, places // count * groups.shape[2] + chosen.gather(1, places % count)
