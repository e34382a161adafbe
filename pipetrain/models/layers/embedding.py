"""The block that turns tokens and their positions into vectors."""

import torch
from torch import Tensor

from pipetrain import operators as ops
from pipetrain.models.layers.block import BlockModule
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.init import init_table
from pipetrain.models.layers.new_rows import NewRows
from pipetrain.models.layers.norms import optional_norm
from pipetrain.models.layers.positions import sinusoids
from pipetrain.models.layers.stack import Stack
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Step


class Embedding(BlockModule):
    """The source's or the target's embedding.

    The row of `pad` starts as zeros. With `reads_pad`, that token is an input, and its row is
    kept from getting a gradient.
    """

    def __init__(self, stack: Stack, vocab: int, pad: int | None, reads_pad: bool) -> None:
        super().__init__()
        self.stack, self.padding_idx = stack, pad if reads_pad else None
        self.weight = init_table(stack, vocab, pad)
        self.new_rows: NewRows | None = None
        if stack.positions == "learned":
            first = stack.first_position
            self.positions = init_table(stack, first + stack.learned_positions, first - 1)
        self.norm = optional_norm(stack, stack.embedding_norm)
        self.dropout = Dropout(stack.dropout)
        self._sinusoids = torch.empty(0)

    def forward(self, context: Context) -> Tensor:
        stack, data, masked = self.stack, context.data, None
        if not isinstance(data, Step):
            data = data.decoder_input if stack.is_decoder else data.source
            masked = data.masked
        x = ops.embedding(data.tokens, self.weight, self.padding_idx)
        x = embedded = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.new_rows is not None:
            x = self.new_rows(data.tokens, x)
        if stack.positions in ("relative", "rotary"):  # Attention knows these positions.
            x = x if stack.embedding_scale == 1 else x * stack.embedding_scale
        else:
            encodings = self._encode_positions(data.positions, data.max_length, x)
            x = torch.add(encodings, x, alpha=stack.embedding_scale)
        if masked is not None:  # fairseq's <pad> has no position, and its row never learns.
            x = torch.where(masked[:, None], embedded.detach() * stack.embedding_scale, x)
        return self.dropout(context, self.norm(x))

    def _encode_positions(self, positions: Tensor, max_length: int, like: Tensor) -> Tensor:
        """Return the learned or sinusoidal encoding of each position."""
        if self.stack.positions == "learned":
            return ops.embedding(positions + self.stack.first_position, self.positions, None)
        if len(table := self._sinusoids) < max_length or table.device != like.device:
            table = self._sinusoids = sinusoids(self.stack, max(1024, 2 * max_length)).to(like)
        return table.index_select(0, positions)
