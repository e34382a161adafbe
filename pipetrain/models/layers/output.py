"""The blocks that end the encoder and the decoder."""

import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.block import BlockModule
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.init import init_table
from pipetrain.models.layers.new_rows import NewRows
from pipetrain.models.layers.norms import optional_norm
from pipetrain.models.layers.stack import Stack
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Logits


class FinalNorm(BlockModule):
    """The norm and the dropout after a stack's last layer. A model may have neither."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.norm = optional_norm(stack, stack.final_norm)
        self.dropout = Dropout(stack.final_dropout)

    def forward(self, context: Context, x: Tensor) -> Tensor:
        return self.dropout(context, self.norm(x))


class Output(FinalNorm):
    """The projection to the vocabulary. Training gets the objective's metrics, decoding logits."""

    def __init__(self, stack: Stack, vocab: int, objective: Objective) -> None:
        super().__init__(stack)
        self.weight = init_table(stack, vocab)
        self.new_rows: NewRows | None = None
        self.bias = nn.Parameter(torch.zeros(vocab), False) if stack.output_bias else None
        self.scale, self.cap, self.objective = stack.output_scale, stack.output_cap, objective

    def forward(self, context: Context, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.objective.compute(self.project(context, x), context.data, context).unbind()

    def prefill(self, context: Context, x: Tensor) -> Logits:
        """Return the logits that follow each prompt's last token."""
        prompts = context.data.target
        return self.step(context, x[prompts.starts + prompts.lengths - 1])

    def step(self, context: Context, x: Tensor) -> Logits:
        """Return a function that computes the logits of some of the hypotheses."""
        logits = self.project(context, x)
        return lambda rows: logits.compute(context, logits.hidden[rows])

    def project(self, context: Context, x: Tensor) -> ops.Projection:
        """Return the logits in a form from which a few rows at a time can be computed."""
        x = super().forward(context, x)
        x = x if self.scale == 1 else x * self.scale
        logits = ops.Projection(x, self.weight, self.bias, soft_cap=self.cap)
        if self.new_rows is None:
            return logits
        return logits._replace(new_ids=self.new_rows.ids, new_weight=self.new_rows.weight)
