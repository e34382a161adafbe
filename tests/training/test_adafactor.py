"""What fairseq's traces cannot show: --scale-parameter with --lr, and a user's own shapes."""

import pytest
import torch

from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.runtime.optimizer import OptimizerStep, WeightRole


@pytest.mark.parametrize("scale_parameter", [False, True])
@pytest.mark.parametrize("beta1", [None, 0.9])
@pytest.mark.parametrize(
    ("shape", "part_sizes"),
    [
        *[((), ()), ((5, 4), ()), ((2, 3, 5, 4), ())],
        *[((6,), (2, 2, 2)), ((6, 4), (3, 3))],
        *[((10,), (6, 2, 2)), ((10, 4), (6, 2, 2)), ((7, 4), (2, 3, 2))],
        # These are too large to be copied into a stack, but for the last one's second group.
        *[((20_000,), ()), ((3, 90, 70), ()), ((300, 70), (100,) * 3), ((340, 70), (300, 20, 20))],
    ],
)
def test_each_part_steps_as_in_transformers(shape, part_sizes, beta1, scale_parameter):
    optimization = pytest.importorskip("transformers.optimization")
    torch.manual_seed(0)
    weight = torch.randn(shape)
    settings = {"beta1": beta1, "weight_decay": 0.1, "scale_parameter": scale_parameter}

    def split(tensor):
        tensor = torch.atleast_1d(tensor)
        return [part.clone() for part in tensor.split(part_sizes or len(tensor))]

    parts = split(weight)
    theirs = optimization.Adafactor(parts, 0.05, relative_step=False, **settings)
    ours = Adafactor(**settings)
    state = {
        name: torch.zeros(size)
        for name, size in ours.state_shapes(weight, WeightRole(part_sizes)).items()
    }
    for number in range(1, 6):
        gradient = torch.randn(shape) * number**2  # Growing gradients get clipped.
        for part, part_gradient in zip(parts, split(gradient), strict=True):
            part.grad = part_gradient
        theirs.step()
        weight.grad = gradient * 4
        ours.step([weight], [state], OptimizerStep(number, lr=0.05, divisor=4.0))
        torch.testing.assert_close(weight, torch.cat(parts).view(shape))


def test_equal_parts_have_the_state_that_checkpoints_store():
    shapes = Adafactor(beta1=0.9).state_shapes(torch.empty(6, 4), WeightRole((2, 2, 2)))
    assert shapes == {"exp_avg_sq_row": (3, 2), "exp_avg_sq_col": (3, 4), "exp_avg": (3, 2, 4)}
    assert Adafactor().state_shapes(torch.empty(6), WeightRole((2, 2, 2))) == {"exp_avg_sq": (3, 2)}
