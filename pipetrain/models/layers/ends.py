"""The blocks before and after the layers: embeddings, the encoder's last norm and the output."""

from functools import partial

import torch
from torch import Tensor, nn

from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.linear import BERT_DEVIATION, drawn
from pipetrain.models.layers.new_rows import NewRows
from pipetrain.models.layers.norms import make_norm
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.positions import sinusoids
from pipetrain.models.layers.projection import logits_of, projected_sums
from pipetrain.models.layers.tape import gradient_of, taped
from pipetrain.models.pairs import Packed
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Logits


def _table(stack: Stack, rows: int, zero_row: int | None = None) -> nn.Parameter:
    def draw(table: Tensor) -> None:
        table.normal_(std=BERT_DEVIATION if stack.first_weights == "bert" else stack.width**-0.5)
        if zero_row is not None:
            table[zero_row] = 0

    return drawn(draw, rows, stack.width)


class Embedding(nn.Module):
    def __init__(self, stack: Stack, vocab: int, pad: int | None, reads_pad: bool) -> None:
        """The row of `pad` starts as zeros. If it is ever read, that gives it no gradient."""
        super().__init__()
        self._stack, self._fixed_row = stack, pad if reads_pad else None
        self.weight = _table(stack, vocab, pad)
        self.new_rows: NewRows | None = None
        if stack.positions == "learned":
            first = stack.first_position
            self.positions = _table(stack, first + stack.learned_positions, first - 1)
        self.norm = make_norm(stack, stack.embedding_norm)
        self.dropout = Dropout(stack.dropout)
        self._sinusoids = torch.empty(0)

    def forward(self, context: Context) -> Tensor:
        return taped(context, self, self._run)

    def _run(self, context: Context) -> Tensor:
        packed = context.data.target if self._stack.is_decoder else context.data.source
        x = self._embed(packed.tokens, packed.positions, packed.width)
        if packed.hidden is not None:  # fairseq's <pad> has no position, and its row never learns.
            bare = self.weight[packed.tokens].to(x.dtype) * self._stack.embedding_scale
            x = torch.where(packed.hidden[:, None], bare, x)
        if context.tape is not None:
            context.tape.append(partial(self._pull, packed))
        return self.dropout(context, self.norm(context, x))

    def _pull(self, packed: Packed, gradient: Tensor) -> None:
        """It touches only the rows that were read."""
        stack = self._stack
        if packed.hidden is not None:
            gradient = gradient * ~packed.hidden[:, None]
        if stack.positions == "learned" and self.positions.requires_grad:
            rows = packed.positions + stack.first_position
            gradient_of(self.positions).index_add_(0, rows, gradient)
        if self.new_rows is not None or self.weight.requires_grad:
            gradient = gradient * stack.embedding_scale
        if self.new_rows is not None:
            gradient = self.new_rows.embed_backward(packed.tokens, gradient)
        if self.weight.requires_grad:
            if self._fixed_row is not None:
                gradient = gradient * (packed.tokens != self._fixed_row)[:, None]
            gradient_of(self.weight).index_add_(0, packed.tokens, gradient)

    def start(self, context: Context) -> None:
        pass

    def step(self, context: Context) -> Tensor:
        step = context.data
        return self.norm(context, self._embed(step.tokens, step.positions[-1:], step.position + 1))

    def _embed(self, tokens: Tensor, positions: Tensor, longest: int) -> Tensor:
        stack, x = self._stack, self.weight.index_select(0, tokens)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.new_rows is not None:
            x = self.new_rows.embed(tokens, x)
        if stack.positions == "relative":
            return x
        if stack.positions == "learned":
            places = self.positions.index_select(0, positions + stack.first_position)
        else:
            if len(table := self._sinusoids) < longest or table.device != x.device:
                table = self._sinusoids = sinusoids(stack, max(1024, 2 * longest)).to(x)
            places = table.index_select(0, positions)
        return torch.add(places, x, alpha=stack.embedding_scale)


class FinalNorm(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.norm = make_norm(stack, stack.final_norm)
        self.dropout = Dropout(stack.final_dropout)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        return taped(context, self, self._run, x)

    def _run(self, context: Context, x: Tensor) -> Tensor:
        return self.dropout(context, self.norm(context, x))


class Output(nn.Module):
    def __init__(self, stack: Stack, vocab: int, objective: Objective) -> None:
        super().__init__()
        self.norm = make_norm(stack, stack.final_norm)
        self.dropout = Dropout(stack.final_dropout)
        self.weight = _table(stack, vocab)
        self.new_rows: NewRows | None = None
        self.bias = nn.Parameter(torch.zeros(vocab), False) if stack.output_bias else None
        self._scale, self._objective = stack.output_scale, objective

    def forward(self, context: Context, x: Tensor) -> tuple[Tensor, ...]:
        x = taped(context, self.norm, self._features, x)
        sums = projected_sums(context, x, self.weight, self._objective, self.bias, self.new_rows)
        return sums.unbind()

    def start(self, context: Context) -> None:
        pass

    def step(self, context: Context, x: Tensor) -> Logits:
        weight, bias = context.cast(self.weight), context.cast(self.bias)
        x = self._features(context, x).to(weight.dtype)
        return lambda rows: logits_of(context, x[rows], weight, bias, self.new_rows)

    def _features(self, context: Context, x: Tensor) -> Tensor:
        x = self.dropout(context, self.norm(context, x))
        if self._scale == 1:
            return x
        if context.tape is not None:
            context.tape.append(lambda gradient: gradient * self._scale)
        return x * self._scale
