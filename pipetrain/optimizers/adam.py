"""fairseq's Adam, on torch's fused kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, OptimizerStep, WeightRole

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Adam:
    """Steps weights with Adam and decoupled weight decay, adding epsilon where fairseq does."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return dict.fromkeys(MOMENTS, tuple(weight.shape))

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        exp_avgs, exp_avg_sqs = ([state[moment] for state in states] for moment in MOMENTS)
        full = partial(torch.full, dtype=torch.float32, device=weights[0].device)
        adamw(
            list(weights),
            [weight.grad for weight in weights],  # type: ignore[misc]
            exp_avgs,
            exp_avg_sqs,
            [],
            list(full((len(weights),), step.number - 1.0).unbind()),
            fused=True,
            grad_scale=full((), step.divisor),
            lr=step.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            # fairseq adds epsilon before the bias correction, torch after it.
            eps=self.eps / math.sqrt(1 - self.betas[1] ** step.number),
            weight_decay=self.weight_decay,
            amsgrad=False,
            maximize=False,
        )
