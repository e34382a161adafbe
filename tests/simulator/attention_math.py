"""The arithmetic of both fused attentions, on [batch, heads, tokens, width] in fp32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tests.simulator.kernels import check


class Sentences:
    """Where each sentence's tokens lie in a batch, which is padded or else packed."""

    def __init__(self, tensor, starts=None, longest=None, lengths=None):
        """`tensor` is [batch, tokens, ...], with a batch of one if `starts` are given."""
        self._packed, self._tokens = starts is not None, tensor.shape[1]
        if not self._packed:
            self.lengths = torch.full((len(tensor),), self._tokens)
            self.longest = self._tokens
            return
        self.lengths = (starts.diff() if lengths is None else lengths).long()
        self.longest = int(self.lengths.max())
        # A GPU reports neither of these mistakes. It reads other memory, or skips tokens.
        check(self.lengths.min() >= 0, "the cumulative lengths decrease")
        check((starts[:-1] + self.lengths).max() <= self._tokens, "the lengths exceed the tokens")
        check(longest is None or longest >= self.longest, "a sentence is longer than max_seqlen")
        positions = torch.arange(self.longest)
        self._real = positions < self.lengths[:, None]
        self._rows = (starts[:-1, None] + positions)[self._real]

    def pad(self, tensor):
        """Turn the operator's [batch, tokens, heads, ...] into [batch, heads, tokens, ...]."""
        if self._packed:
            padded = tensor.new_zeros(*self._real.shape, *tensor.shape[2:])
            padded[self._real] = tensor[0, self._rows]
            tensor = padded
        return tensor.transpose(1, 2).float()

    def unpad(self, padded):
        """Undo `pad`. Tokens of no sentence are left unwritten."""
        padded = padded.transpose(1, 2)
        if not self._packed:
            return padded
        packed = padded.new_full((1, self._tokens, *padded.shape[2:]), torch.nan)
        packed[0, self._rows] = padded[self._real]
        return packed


def visible_keys(queries, keys, before=None, after=None, from_the_end=False):
    """Return [batch, 1, queries, keys]: whether a query attends to a key.

    `before` and `after` limit the distance from the query's own position, which `from_the_end`
    counts so that the last query lies on the last key.
    """
    rows, columns = torch.arange(queries.longest)[:, None], torch.arange(keys.longest)
    query_count, key_count = queries.lengths.view(-1, 1, 1, 1), keys.lengths.view(-1, 1, 1, 1)
    visible = (rows < query_count) & (columns < key_count)
    ahead = columns - rows - (key_count - query_count if from_the_end else 0)
    if before is not None:
        visible &= ahead >= -before
    if after is not None:
        visible &= ahead <= after
    return visible


@dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    visible: Tensor
    scale: float | None
    bias: Tensor | None = None
    dropout: Tensor | float = 1.0
    """Multiplies the weights."""

    def __post_init__(self):
        self._group = self.query.shape[1] // self.key.shape[1]
        self.key = self.key.repeat_interleave(self._group, 1)
        self.value = self.value.repeat_interleave(self._group, 1)
        if self.scale is None:
            self.scale = self.query.shape[-1] ** -0.5

    def forward(self):
        """Return the output and each query's logsumexp. A query without keys gives zeros."""
        scores = self._scores()
        logsumexp = scores.logsumexp(-1)
        return (self._weights(scores, logsumexp) * self.dropout) @ self.value, logsumexp

    def backward(self, grad_output, output, logsumexp):
        """Return the gradients of the query, key, value and scores.

        Like the kernels, it trusts the output and logsumexp that it is given.
        """
        weights = self._weights(self._scores(), logsumexp)
        grad_weights = (grad_output @ self.value.mT) * self.dropout
        grad_scores = weights * (grad_weights - (grad_output * output).sum(-1, keepdim=True))
        grad_query = grad_scores @ self.key * self.scale
        grad_key = grad_scores.mT @ self.query * self.scale
        grad_value = (weights * self.dropout).mT @ grad_output
        shared = (grad.unflatten(1, (-1, self._group)).sum(2) for grad in (grad_key, grad_value))
        return grad_query, *shared, grad_scores

    def _scores(self):
        scores = self.query @ self.key.mT * self.scale
        if self.bias is not None:
            scores += self.bias
        return scores.masked_fill_(~self.visible, -torch.inf)

    @staticmethod
    def _weights(scores, logsumexp):
        return (scores - logsumexp[..., None]).exp_().masked_fill_(scores == -torch.inf, 0)
