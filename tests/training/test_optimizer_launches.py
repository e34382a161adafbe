"""What an optimiser's step asks of a GPU, for a model with NLLB 3.3B's 48 layers.

The simulated GPU steps a narrow one. At the real width the tensors are on the meta device.
"""

import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipetrain.optimizers import Adafactor, Adam, Averaging, Muon, muon
from pipetrain.runtime.memory import TensorMemory, bytes_in
from pipetrain.runtime.optimizer import OptimizerStep, WeightRole
from tests.simulator.counts import counting

OPTIMIZERS = {
    "adafactor": Adafactor(),
    "decaying adafactor": Adafactor(weight_decay=0.1),
    "scaled adafactor": Adafactor(scale_parameter=True, relative_step=True),
    "muon": Muon(Adam(weight_decay=0.1)),
    "adam": Adam(),
    "averaged adam": Averaging(Adam(), decay=0.999),
}
MOST_LAUNCHES = 1500

every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
with_and_without_lora = pytest.mark.parametrize("rank", [None, 12], ids=["full", "lora"])


def trained_weights(width, vocabulary, rank):
    """Yield the shape and role of each weight, or with a rank of each projection's adapters."""
    # Each is the number of parts, and one part's outputs and inputs.
    encoder = [(3, width, width), (1, width, width), (1, 4 * width, width), (1, width, 4 * width)]
    decoder = [*encoder, (1, width, width), (2, width, width), (1, width, width)]
    for parts, outputs, inputs in 24 * encoder + 24 * decoder:
        if rank:
            yield (parts * rank, inputs), WeightRole((rank,) * parts, is_matrix=True)
            yield (parts * outputs, rank), WeightRole((outputs,) * parts, is_matrix=True)
        else:
            yield (parts * outputs, inputs), WeightRole((outputs,) * parts, is_matrix=True)
            yield (parts * outputs,), WeightRole((outputs,) * parts)
    if not rank:
        norms = 24 * 2 + 24 * 3 + 2
        yield from [((width,), WeightRole())] * 2 * norms
        yield (vocabulary, width), WeightRole()


def prepare_step(optimizer, shapes_and_roles, device):
    """Return a function that takes one step, and the bytes of weights, gradients and state."""
    weights, states = [], []
    for shape, role in shapes_and_roles:
        weight = torch.ones(shape, device=device)
        weight.grad = torch.ones(shape, device=device)
        state_shapes = optimizer.state_shapes(weight, role)
        weights.append(weight)
        states.append({name: weight.new_zeros(size) for name, size in state_shapes.items()})
    step = partial(optimizer.step, weights, states, OptimizerStep(1, 1e-3, divisor=2.0, update=1))
    return step, 2 * bytes_in(weights) + bytes_in(states)


class Launches(TorchDispatchMode):
    """Counts the kernels that CUDA 12 would launch, by MultiTensorApply.cuh and Shape.cu."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.startswith(("_foreach_", "_fused_")):
            self.total += count_foreach_launches([arg for arg in args[:4] if isinstance(arg, list)])
            assert name.endswith("_")
            return None  # It returns nothing, and is slow on the meta device.
        if name == "cat":
            assert all(tensor.is_contiguous() and tensor.dim() <= 4 for tensor in args[0])
            self.total += math.ceil(len(args[0]) / 128)
        elif name == "baddbmm":
            self.total += 2  # The addend is copied first.
        elif not operator.is_view and name not in ("_unsafe_view", "new_empty"):
            self.total += 1
        return operator(*args, **(kwargs or {}))


def count_foreach_launches(lists):
    """A launch ends after 320 blocks of 65,536 elements, or when its table of tensors is full."""
    for tensors in zip(*lists, strict=True):  # Otherwise each tensor would get its own launch.
        assert all(tensor.is_contiguous() for tensor in tensors)
        assert {(t.shape, t.dtype) for t in tensors} == {(tensors[0].shape, torch.float32)}
    most_tensors = {1: 110, 2: 64, 4: 36}[len(lists)]
    launches = blocks = count = 0
    for tensor in lists[0]:
        filled, blocks = divmod(blocks + math.ceil(tensor.numel() / 65_536), 320)
        launches += filled
        count = int(blocks > 0) if filled else count + 1
        if count == most_tensors:
            launches, blocks, count = launches + 1, 0, 0
    return launches + (blocks > 0)


@every_optimizer
@with_and_without_lora
def test_a_step_at_the_real_width_takes_few_launches_and_little_memory(
    optimizer, rank, monkeypatch
):
    monkeypatch.setattr(muon, "_multiplies_in_bfloat16", lambda x: True)
    step, held = prepare_step(optimizer, trained_weights(2048, 256_206, rank), "meta")
    with Launches() as launches, TensorMemory() as memory:
        step()
    assert 0 < launches.total <= MOST_LAUNCHES
    assert memory.peak <= max(0.025 * held, 100 << 20)


@pytest.mark.gpu
@pytest.mark.simulated
@every_optimizer
@with_and_without_lora
def test_a_step_never_waits_and_its_products_are_aligned(optimizer, rank):
    step, _ = prepare_step(optimizer, trained_weights(20, 101, rank), "cuda")
    with counting() as counts:
        step()
    assert not counts.host_waits and not counts.unaligned_products
    assert 0 < counts.launches.total() <= MOST_LAUNCHES
