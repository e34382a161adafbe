"""What fairseq's traces cannot show: --scale-parameter with --lr, and a user's own shapes."""

import pytest
import torch

from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.runtime.optimizer import OptimizerStep, Role


@pytest.mark.parametrize("beta1", [None, 0.9])
@pytest.mark.parametrize(
    ("shape", "parts"), [((), 1), ((6,), 3), ((5, 4), 1), ((6, 4), 2), ((2, 3, 5, 4), 1)]
)
def test_each_part_steps_as_in_transformers(shape, parts, beta1):
    optimization = pytest.importorskip("transformers.optimization")
    torch.manual_seed(0)
    weight, settings = torch.randn(shape), {"beta1": beta1, "weight_decay": 0.1}
    apart = [part.clone() for part in torch.atleast_1d(weight).chunk(parts)]
    theirs = optimization.Adafactor(apart, 0.05, relative_step=False, **settings)
    ours = Adafactor(scale_parameter=True, **settings)
    slots = {name: torch.zeros(size) for name, size in ours.slots(weight, Role(parts)).items()}
    for number in range(1, 6):
        gradient = torch.randn(shape) * number**2  # Growing gradients get clipped.
        for part, own in zip(apart, torch.atleast_1d(gradient).chunk(parts), strict=True):
            part.grad = own.clone()
        theirs.step()
        weight.grad = gradient * 4
        ours.step([weight], [slots], OptimizerStep(number, lr=0.05, divisor=4.0))
        torch.testing.assert_close(weight, torch.cat(apart).view(shape))
