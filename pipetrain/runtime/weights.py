"""One lane's modules, with their gradients and Adam's state."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block, derive_seed
from pipetrain.planning.plan import Plan
from pipetrain.runtime.engine import AdamStep

MOMENTS = ("exp_avg", "exp_avg_sq")
_ALIGNMENT = 64  # Elements; vector kernels want each gradient to start on a boundary.
_global_generator = threading.Lock()


def build_block(block: Block, seed: int) -> nn.Module:
    """On the CPU, with weights that depend only on the seed and the block's name."""
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, block.name))
        return block.build()


def build_modules(
    blocks: Iterable[Block], seed: int, device: str | torch.device
) -> dict[str, nn.Module]:
    """Modules by name, in which each tie is one Parameter."""
    modules = {}
    tied: dict[str, nn.Parameter] = {}
    for block in blocks:
        module = modules[block.name] = build_block(block, seed).to(device)
        for path, tie in block.shares.items():
            parent, _, name = path.rpartition(".")
            weight = tied.setdefault(tie, module.get_parameter(path))
            module.get_submodule(parent).register_parameter(name, weight)
    return modules


def named_tensors(modules: Mapping[str, nn.Module], plan: Plan) -> dict[str, Tensor]:
    """Parameters and buffers by the names that checkpoints use."""
    first_name = {name: tie.parameters[0] for tie in plan.ties for name in tie.parameters}
    return {
        first_name.get(name, name): tensor
        for block, module in modules.items()
        for name, tensor in module.state_dict(prefix=f"{block}.", keep_vars=True).items()
    }


class Weights:
    def __init__(self, blocks: Sequence[Block], plan: Plan, lane: int, seed: int) -> None:
        own = [blocks[index] for stage in plan.stages_on(lane) for index in plan.stages[stage]]
        self.device = plan.places[lane].device
        self.modules = build_modules(own, seed, self.device)
        self.tensors = named_tensors(self.modules, plan)
        self.copies = {tie.parameters[0] for tie in plan.ties if lane in tie.lanes[1:]}
        """Tied weights that another lane owns."""
        # A module may know one weight by two names; it is still stepped once.
        names = {t: name for name, t in reversed(self.tensors.items()) if t.requires_grad}
        self.parameters = {name: tensor for tensor, name in reversed(names.items())}
        self.flat_gradient: Tensor | None = None
        self._moments: dict[str, Tensor] = {}

    def zero_gradients(self) -> None:
        """Gradients are views of one buffer, made on first use so that inference needs none."""
        if self.flat_gradient is not None:
            self.flat_gradient.zero_()
            return
        parameters = list(self.parameters.values())
        sizes = [math.ceil(p.numel() / _ALIGNMENT) * _ALIGNMENT for p in parameters]
        dtype = parameters[0].dtype if parameters else None
        self.flat_gradient = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
        for parameter, part in zip(parameters, self.flat_gradient.split(sizes), strict=False):
            # `.data` gives each view a version counter of its own.
            parameter.grad = part[: parameter.numel()].view_as(parameter).data

    def gradient(self, name: str) -> Tensor:
        gradient = self.parameters[name].grad
        assert gradient is not None
        return gradient

    def gradient_norm(self) -> Tensor:
        owned = [self.gradient(name) for name in self.parameters if name not in self.copies]
        norms = torch._foreach_norm(owned) if owned else [torch.zeros((), device=self.device)]
        return torch.linalg.vector_norm(torch.stack(norms), dtype=torch.float64)

    @torch.no_grad()
    def step(self, adam: AdamStep) -> None:
        if not self.parameters:
            return
        first, second = ([self._moment(kind, name) for name in self.parameters] for kind in MOMENTS)
        full = partial(torch.full, dtype=torch.float32, device=self.device)
        adamw(
            list(self.parameters.values()),
            [self.gradient(name) for name in self.parameters],
            first,
            second,
            [],
            list(full((len(first),), adam.number - 1.0).unbind()),
            fused=True,
            grad_scale=full((), adam.divisor),
            lr=adam.lr,
            beta1=adam.betas[0],
            beta2=adam.betas[1],
            # fairseq adds epsilon before the bias correction, torch after it.
            eps=adam.eps / math.sqrt(1 - adam.betas[1] ** adam.number),
            weight_decay=adam.weight_decay,
            amsgrad=False,
            maximize=False,
        )

    def state(self, optimizer: bool) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.tensors.items()}
        if optimizer:
            state |= self._moments
        return {
            key: tensor.detach().cpu()
            for key, tensor in state.items()
            if key.partition("/")[2] not in self.copies
        }

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            _restore(tensor, state, f"model/{name}")
        self._moments.clear()
        for kind in MOMENTS:
            for name in self.parameters:
                if f"{kind}/{name}" in state:
                    _restore(self._moment(kind, name), state, f"{kind}/{name}")

    def _moment(self, kind: str, name: str) -> Tensor:
        key = f"{kind}/{name}"
        if key not in self._moments:
            self._moments[key] = torch.zeros_like(self.parameters[name])
        return self._moments[key]


def _restore(tensor: Tensor, state: Mapping[str, Tensor], key: str) -> None:
    stored = state.get(key)
    if stored is None or stored.shape != tensor.shape:
        found = "none" if stored is None else f"one of {list(stored.shape)}"
        raise UserError(
            f"this model needs a tensor {key} of shape {list(tensor.shape)}, but the checkpoint "
            f"has {found}. Use the model and the vocabulary that it was trained with."
        )
    tensor.copy_(stored)
