"""One lane's tensors: its weights, their gradients and their optimizer state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipetrain.planning.plan import Plan
from pipetrain.runtime.building import named_tensors
from pipetrain.runtime.optimizer import (
    AVERAGE,
    NO_ROW_RULES,
    Optimizer,
    OptimizerStep,
    RowRules,
    WeightRole,
)
from pipetrain.runtime.quantized import quantized_in
from pipetrain.runtime.tensors import PIECE_ELEMENTS, TensorSpec

_ALIGNMENT = 64  # Elements; vector kernels want each gradient to start on a boundary.


class Inventory(NamedTuple):
    """A lane's tensors by their keys in a checkpoint, such as `model/NAME` and `exp_avg/NAME`."""

    model: dict[str, TensorSpec]
    """Parameters, buffers and the weights' moving averages, if they have any."""
    optimizer_state: dict[str, TensorSpec]
    """Every state tensor that the optimizer wants, whether or not it has been made yet."""
    first_steps: dict[str, int]
    """The first step of each weight whose state has been made, by that step or by loading."""
    frozen: list[str]
    """The keys of the parameters that are not trained."""
    quantized: dict[str, TensorSpec]
    """The matrices that are quantised as they are written, and so cannot be read back."""

    def existing(self) -> dict[str, TensorSpec]:
        """Return the model's tensors, and the optimizer state that has been made."""
        state = self.optimizer_state
        return self.model | {
            key: state[key] for key in state if weight_name(key) in self.first_steps
        }

    def accepts(self, key: str) -> bool:
        """Return whether the lane has a place to load this tensor into."""
        return key in self.model or key in self.optimizer_state or key in self.quantized


def weight_name(key: str) -> str:
    """Return the NAME of a key such as `exp_avg/NAME`."""
    return key.partition("/")[2]


class Weights:
    """Holds one lane's weights, gradients and optimizer state, and steps, reads and writes them."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        plan: Plan,
        lane: int,
        optimizer: Optimizer,
        roles: Mapping[Tensor, WeightRole] | None = None,
        row_rules: Mapping[str, RowRules] | None = None,
    ) -> None:
        self.modules, self._optimizer = modules, optimizer
        self._row_rules = row_rules or {}
        self.device = plan.places[lane].device
        self.tensors = named_tensors(modules, plan)
        matrices = {id(matrix.codes): matrix for matrix in quantized_in(modules.values())}
        self.quantized = {
            f"model/{name.removesuffix('.codes')}": matrices[id(tensor)]
            for name, tensor in self.tensors.items()
            if id(tensor) in matrices
        }
        """The quantised matrices, by the keys of the weights that they stand for."""
        self.copies = {tie.parameters[0] for tie in plan.ties if lane in tie.lanes[1:]}
        """The names of the tied weights that another lane owns."""
        self._on_several_lanes = {tie.parameters[0] for tie in plan.ties if len(tie.lanes) > 1}
        # A module may know one weight by two names; it is still stepped once.
        names = {t: name for name, t in reversed(self.tensors.items()) if t.requires_grad}
        self.trained = {name: tensor for tensor, name in reversed(names.items())}
        self._state_shapes = {
            name: dict(optimizer.state_shapes(weight, (roles or {}).get(weight, WeightRole())))
            for name, weight in self.trained.items()
        }
        self._averages = {
            name: weight.detach().clone()
            for name, weight in self.trained.items()
            if self._state_shapes[name].pop(AVERAGE, None) is not None
        }
        self.flat_gradient: Tensor | None = None
        self._states: dict[str, dict[str, Tensor]] = {}
        self._first_steps: dict[str, int] = {}
        self.write_report: Future | None = None
        """The outcome of the latest save in which this lane has written its tensors."""

    def zero_gradients(self) -> None:
        """Zero the gradients: views of one buffer, made on first use so inference needs none."""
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
        """Free the gradients' memory until the next `zero_gradients`."""
        self.flat_gradient = None
        for weight in self.trained.values():
            weight.grad = None

    def gradient(self, name: str) -> Tensor:
        gradient = self.trained[name].grad
        assert gradient is not None
        return gradient

    def gradient_norm(self) -> Tensor:
        """Return the norm of this lane's gradients, without tied weights that others own."""
        owned = [self.gradient(name) for name in self.trained if name not in self.copies]
        norms = torch._foreach_norm(owned) if owned else [torch.zeros((), device=self.device)]
        return torch.linalg.vector_norm(torch.stack(norms), dtype=torch.float64)

    @torch.no_grad()
    def step(self, step: OptimizerStep) -> None:
        """Run the optimizer. A weight that was unfrozen late counts steps from its own first."""
        calls = defaultdict(list)
        for name in self.trained:
            if name not in self._states:
                self._allocate_state(name, step.number)
            # A GPU rounds a batch's sums by its size, and a tied weight's copies must stay equal.
            alone = name if name in self._on_several_lanes or name in self._row_rules else None
            calls[self._first_steps[name], alone].append(name)
        for (first, _), names in calls.items():
            weights = [self.trained[name] for name in names]
            states = [self._states[name] for name in names]
            number, rows = step.number - first + 1, self._row_rules.get(names[0], NO_ROW_RULES)
            self._optimizer.step(weights, states, replace(step, number=number, rows=rows))

    def reset_optimizer_state(self, first_steps: Mapping[str, int]) -> None:
        """Drop all optimizer state, and allocate it anew for the weights in `first_steps`."""
        self._states.clear()
        self._first_steps.clear()
        for name in self.trained:
            if name in first_steps:
                self._allocate_state(name, first_steps[name])

    def _allocate_state(self, name: str, first_step: int) -> None:
        """Allocate one weight's optimizer state as zeros."""
        weight, shapes = self.trained[name], self._state_shapes[name]
        self._states[name] = {entry: _zeros(weight, shape) for entry, shape in shapes.items()}
        if name in self._averages:
            self._states[name][AVERAGE] = self._averages[name]
        self._first_steps[name] = first_step

    def restart_averages(self) -> None:
        """Set each moving average to its weight's present value."""
        for name, average in self._averages.items():
            average.copy_(self.trained[name].detach())

    @contextmanager
    def use_averages(self, wanted: bool) -> Iterator[None]:
        """If `wanted`, swap the weights for their moving averages during the `with` block."""
        originals = {name: self.trained[name].data for name in self._averages if wanted}
        try:
            for name in originals:
                self.trained[name].data = self._averages[name]
            yield
        finally:
            for name, values in originals.items():
                self.trained[name].data = values

    def inventory(self) -> Inventory:
        """List the keys, shapes and types of this lane's tensors."""
        state = {
            f"{entry}/{name}": TensorSpec(shape, weight.dtype)
            for name, weight in self.trained.items()
            for entry, shape in self._state_shapes[name].items()
        }
        model = {f"model/{name}": TensorSpec.of(tensor) for name, tensor in self.tensors.items()}
        model |= {f"{AVERAGE}/{name}": TensorSpec.of(mean) for name, mean in self._averages.items()}
        frozen = [
            f"model/{name}"
            for name, tensor in self.tensors.items()
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        ]
        quantized = {key: TensorSpec(m.shape, torch.float32) for key, m in self.quantized.items()}
        parts = {f"{key}.{part}" for key in quantized for part in ("codes", "scales")}
        model = {key: spec for key, spec in model.items() if key not in parts}
        frozen = [key for key in frozen if key not in parts]
        return Inventory(model, state, dict(self._first_steps), [*frozen, *quantized], quantized)

    def loaded_tensors(self) -> list[Tensor]:
        """Return all that loading fills, in an order that is the same in every replica."""
        packed = [part.detach() for m in self.quantized.values() for part in m.parameters()]
        return [*map(self.lookup, self.inventory().existing()), *packed]

    def non_finite_weights(self) -> list[str]:
        """Return the names of the weights that hold NaN or infinity.

        Buffers are left out, and so is -inf in a frozen weight: both may serve as masks.
        """
        names = []
        for name, weight in self.tensors.items():
            if isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.numel():
                low, high = (end.item() for end in weight.detach().aminmax())
                if not high < math.inf or (low == -math.inf and weight.requires_grad):
                    names.append(name.removesuffix(".scales") if self.quantized else name)
        return names

    def lookup(self, key: str) -> Tensor:
        """Return the tensor that has this key in a checkpoint, without copying it."""
        group, _, name = key.partition("/")
        if group == "model":
            return self.tensors[name].detach()
        return self._averages[name] if group == AVERAGE else self._states[name][group]

    def read(self, key: str, start: int) -> Tensor:
        """Return the piece of a flattened tensor that begins at element `start`, on the CPU."""
        # A copy, since a view would take its whole storage to another process.
        return self.lookup(key).flatten()[start : start + PIECE_ELEMENTS].to("cpu", copy=True)

    def write(self, key: str, start: int, piece: Tensor) -> None:
        """Overwrite the piece of a flattened tensor that begins at element `start`."""
        if key in self.quantized:
            self.quantized[key].write(start, piece)
            return
        tensor = self.lookup(key)
        dense = tensor.contiguous()
        dense.view(-1)[start : start + PIECE_ELEMENTS] = piece
        if dense is not tensor:
            tensor.copy_(dense)


def _zeros(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Make a state tensor. One of the weight's shape gets its layout, as fused kernels need."""
    return torch.zeros_like(weight) if shape == weight.shape else weight.new_zeros(shape)
