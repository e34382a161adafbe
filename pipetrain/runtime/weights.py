"""One lane's tensors: its weights, their gradients and the optimiser's slots."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipetrain.planning.plan import Plan
from pipetrain.runtime.building import named_tensors
from pipetrain.runtime.optimizer import AVERAGE, Optimizer, OptimizerStep, Role
from pipetrain.runtime.tensors import PIECE, Spec

_ALIGNMENT = 64  # Elements; vector kernels want each gradient to start on a boundary.


class Inventory(NamedTuple):
    """A lane's tensors by their keys in a checkpoint: `model/NAME` and `SLOT/NAME`."""

    model: dict[str, Spec]
    """With the weights' moving averages, if they have any."""
    slots: dict[str, Spec]
    first_steps: dict[str, int]
    """Of each weight whose slots exist. Its first step makes them, or loading does."""

    def held(self) -> dict[str, Spec]:
        """The model, and the slots that exist."""
        made = {k: spec for k, spec in self.slots.items() if weight_of(k) in self.first_steps}
        return self.model | made


def weight_of(key: str) -> str:
    return key.partition("/")[2]


class Weights:
    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        plan: Plan,
        lane: int,
        optimizer: Optimizer,
        roles: Mapping[Tensor, Role] | None = None,
    ) -> None:
        self.modules, self._optimizer = modules, optimizer
        self.device = plan.places[lane].device
        self.tensors = named_tensors(modules, plan)
        self.copies = {tie.parameters[0] for tie in plan.ties if lane in tie.lanes[1:]}
        """Tied weights that another lane owns."""
        # A module may know one weight by two names; it is still stepped once.
        names = {t: name for name, t in reversed(self.tensors.items()) if t.requires_grad}
        self.trained = {name: tensor for tensor, name in reversed(names.items())}
        self._shapes = {
            name: dict(optimizer.slots(weight, (roles or {}).get(weight, Role())))
            for name, weight in self.trained.items()
        }
        self._averages = {
            name: weight.detach().clone()
            for name, weight in self.trained.items()
            if self._shapes[name].pop(AVERAGE, None) is not None
        }
        self.flat_gradient: Tensor | None = None
        self._slots: dict[str, dict[str, Tensor]] = {}
        self._first_steps: dict[str, int] = {}

    def zero_gradients(self) -> None:
        """Gradients are views of one buffer, made on first use so that inference needs none."""
        if self.flat_gradient is not None:
            self.flat_gradient.zero_()
            return
        weights = list(self.trained.values())
        sizes = [math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT for weight in weights]
        dtype = weights[0].dtype if weights else None
        self.flat_gradient = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
        for weight, part in zip(weights, self.flat_gradient.split(sizes), strict=False):
            # `.data` gives each view a version counter of its own.
            weight.grad = part[: weight.numel()].view_as(weight).data

    def drop_gradients(self) -> None:
        self.flat_gradient = None
        for weight in self.trained.values():
            weight.grad = None

    def gradient(self, name: str) -> Tensor:
        gradient = self.trained[name].grad
        assert gradient is not None
        return gradient

    def gradient_norm(self) -> Tensor:
        owned = [self.gradient(name) for name in self.trained if name not in self.copies]
        norms = torch._foreach_norm(owned) if owned else [torch.zeros((), device=self.device)]
        return torch.linalg.vector_norm(torch.stack(norms), dtype=torch.float64)

    @torch.no_grad()
    def step(self, step: OptimizerStep) -> None:
        """A weight that was frozen before counts its steps from its own first."""
        cohorts = defaultdict(list)
        for name in self.trained:
            if name not in self._slots:
                self._make_slots(name, step.number)
            cohorts[self._first_steps[name]].append(name)
        for first, names in cohorts.items():
            weights, slots = [self.trained[n] for n in names], [self._slots[n] for n in names]
            self._optimizer.step(weights, slots, replace(step, number=step.number - first + 1))

    def reset_optimizer_state(self, first_steps: Mapping[str, int]) -> None:
        """Drop all slots, and make empty ones for the weights in `first_steps`, to be loaded."""
        self._slots.clear()
        self._first_steps.clear()
        for name in self.trained:
            if name in first_steps:
                self._make_slots(name, first_steps[name])

    def _make_slots(self, name: str, first_step: int) -> None:
        weight, shapes = self.trained[name], self._shapes[name]
        self._slots[name] = {slot: _zeros(weight, shape) for slot, shape in shapes.items()}
        if name in self._averages:
            self._slots[name][AVERAGE] = self._averages[name]
        self._first_steps[name] = first_step

    def restart_averages(self) -> None:
        for name, average in self._averages.items():
            average.copy_(self.trained[name].detach())

    @contextmanager
    def averaged(self, wanted: bool) -> Iterator[None]:
        """Meanwhile the modules compute with the moving averages. Nothing is copied."""
        own = {name: self.trained[name].data for name in self._averages if wanted}
        try:
            for name in own:
                self.trained[name].data = self._averages[name]
            yield
        finally:
            for name, values in own.items():
                self.trained[name].data = values

    def inventory(self) -> Inventory:
        slots = {
            f"{slot}/{name}": Spec(shape, weight.dtype)
            for name, weight in self.trained.items()
            for slot, shape in self._shapes[name].items()
        }
        model = {f"model/{name}": Spec.of(tensor) for name, tensor in self.tensors.items()}
        model |= {f"{AVERAGE}/{name}": Spec.of(own) for name, own in self._averages.items()}
        return Inventory(model, slots, dict(self._first_steps))

    def not_finite(self) -> list[str]:
        """Buffers are left out, and so is -inf in a fixed weight: both may serve as masks."""
        names = []
        for name, weight in self.tensors.items():
            if isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.numel():
                low, high = (end.item() for end in weight.detach().aminmax())
                if not high < math.inf or (low == -math.inf and weight.requires_grad):
                    names.append(name)
        return names

    def stored(self, key: str) -> Tensor:
        group, _, name = key.partition("/")
        of_model = {"model": self.tensors, AVERAGE: self._averages}
        return (of_model[group][name] if group in of_model else self._slots[name][group]).detach()

    def read(self, key: str, start: int) -> Tensor:
        # A copy, since a view would take its whole storage to another process.
        return self.stored(key).flatten()[start : start + PIECE].to("cpu", copy=True)

    def write(self, key: str, start: int, piece: Tensor) -> None:
        tensor = self.stored(key)
        dense = tensor.contiguous()
        dense.view(-1)[start : start + PIECE] = piece
        if dense is not tensor:
            tensor.copy_(dense)


def _zeros(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Fused kernels need a slot of the weight's shape to have its layout too."""
    return torch.zeros_like(weight) if shape == weight.shape else weight.new_zeros(shape)
