"""The public face of the engine: a torch module whose blocks run in stages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipetrain.api.arguments import Device, check_choice, is_count, resolve_split
from pipetrain.api.batches import count_rows, first_rows, split_batch
from pipetrain.api.losses import Loss, chunk_losses
from pipetrain.api.outputs import join_outputs
from pipetrain.api.runner import FEED_IO, Feed, Runner, autocast_dtype
from pipetrain.errors import UserError
from pipetrain.models.custom.user_blocks import UserModel, as_blocks, hook_tables, refuse_hooks
from pipetrain.models.custom.wrapper import wrap_blocks
from pipetrain.planning.blocks import Block, Names, as_names
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.profiling.profiler import choose_balance
from pipetrain.runtime.building import tie_weights
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.values import map_tensors


class Pipeline(nn.Module):
    """A model in stages. It has the parameters and the state dict of the unsplit model.

    Args:
        model: An `nn.Sequential`, or a list of modules and `Block`s. Modules are moved to their
            devices, not copied.
        balance: The number of blocks in each stage, or "auto" to measure them on `sample`.
            By default one stage, or "auto" when several devices are named.
        devices: One for each stage. Stages with the same device share a lane; "cpu:0" and
            "cpu:1" are two lanes. By default the GPUs, or else CPU lanes.
        chunks: Micro-batches in a batch. By default 4 for each lane, or 1 on a single lane.
        schedule: "1f1b" or "gpipe".
        recompute: "never", "except_last" or "always": the chunks whose activations are computed
            again for the backward pass instead of being kept.
        inputs: The names by which blocks read the input. With several, the input is a tuple.
        sample: A typical input batch, for an automatic balance.
    """

    def __init__(
        self,
        model: UserModel,
        balance: Sequence[int] | str | None = None,
        *,
        devices: Sequence[Device] | None = None,
        chunks: int | None = None,
        schedule: str = "1f1b",
        recompute: str = "never",
        inputs: Names = "x",
        sample: Any = None,
    ) -> None:
        super().__init__()
        check_choice("schedule", schedule, ("1f1b", "gpipe"))
        check_choice("recompute", recompute, ("never", "except_last", "always"))
        if chunks is not None and not is_count(chunks):
            raise UserError(f"chunks is {chunks!r}; expected a whole number above 0.")
        self._inputs = as_names(inputs, "inputs")
        blocks = as_blocks(model, self._inputs)
        self._models_hooks = hook_tables(model)  # Checked at each call: hooks may come later.
        sizes, places = resolve_split(len(blocks), balance, devices)
        self._chunks = int(chunks or default_chunks(len(set(places))))
        self._schedule, self._recompute = schedule, recompute
        self._runner = Runner(
            blocks, sizes or self._measure_balance(blocks, places, sample), places
        )
        self.training = getattr(model, "training", True)
        self._build(blocks)

    @property
    def balance(self) -> list[int]:
        """The number of blocks in each stage."""
        return self._runner.plan.balance

    @property
    def devices(self) -> list[str]:
        """The device of each stage."""
        return self._runner.plan.devices

    @property
    def chunks(self) -> int:
        """The number of micro-batches in a batch."""
        return self._chunks

    def forward(self, input: Any) -> Any:
        """Return the model's output, without gradients, on the last stage's device."""
        with torch.no_grad():
            chunks = split_batch(input, self._chunks)
            feeds = [Feed(self._name_inputs(chunk)) for chunk in chunks]
            run = partial(self._runner.run, self._initialize_modules(feeds[0]))

            def trial(rows: int) -> Any:
                return run([Feed(self._name_inputs(first_rows(input, rows)))], trial=True)[0]

            return join_outputs(run(feeds), [count_rows(chunk) for chunk in chunks], trial)

    def train_step(
        self, input: Any, target: Any, loss: Loss, *, reduction: str | None = None
    ) -> Tensor:
        """Do what `loss(model(input), target).backward()` does, and return that loss.

        `reduction` says whether `loss` takes the "mean" or the "sum" over a batch. By default it
        is the loss's own `reduction`, or else "mean".
        """
        refuse_hooks(hook_tables(self), "Pipeline")
        with torch.enable_grad():
            chunks = split_batch((input, target), self._chunks)
        losses = chunk_losses(loss, reduction, target, chunks)
        feeds = [Feed(self._name_inputs(x), y, f) for (x, y), f in zip(chunks, losses, strict=True)]
        parts = self._runner.run(
            self._initialize_modules(feeds[0]), feeds, self._schedule, self._recompute
        )
        return torch.stack(parts).sum()

    def extra_repr(self) -> str:
        return f"balance={self.balance}, devices={self.devices}, chunks={self.chunks}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Allow conversions such as `half()`, but refuse those that would move a stage."""
        for place in self._runner.plan.places:
            probe = torch.empty(0, device=place.device)
            if fn(probe).device != probe.device:
                raise UserError(
                    f"this pipeline's stages are on {', '.join(self.devices)} and cannot be moved. "
                    "Make another Pipeline with other devices."
                )
        return super()._apply(fn, recurse)

    def _name_inputs(self, input: Any) -> dict[str, Any]:
        """Return the input's values by the names that blocks read."""
        values = input if len(self._inputs) != 1 else [input]
        if not isinstance(values, tuple | list) or len(values) != len(self._inputs):
            raise UserError(
                f"the model's inputs are {', '.join(self._inputs)}. "
                f"Give them as one tuple of {len(self._inputs)}."
            )
        return dict(zip(self._inputs, values, strict=True))

    def _measure_balance(
        self, blocks: Sequence[Block], places: Sequence[Place], sample: Any
    ) -> list[int]:
        """Profile the blocks on `sample`, and return the best balance."""
        if sample is None:
            raise UserError(
                "an automatic balance is measured on a batch, and none was given. "
                "Pass a typical input as sample=, or give the balance as a list."
            )
        chunks = split_batch(map_tensors(Tensor.detach, sample), self._chunks)
        return choose_balance(
            wrap_blocks(blocks, FEED_IO),
            [Chunk(Feed(self._name_inputs(chunk))) for chunk in chunks],
            places,
            schedule=self._schedule,
            recompute=self._recompute,
            dtype=autocast_dtype(places),
        )

    def _build(self, blocks: Sequence[Block]) -> None:
        """Build and place one block at a time, so that no device has to hold the whole model."""
        devices = self._runner.devices
        built = ((b, b.build().to(device)) for b, device in zip(blocks, devices, strict=True))
        self._modules.update(tie_weights(built))
        # Backwards, so that whatever is shared ends up with the first block that uses it.
        for module, device in reversed(list(zip(self._block_modules(), devices, strict=True))):
            module.to(device)

    def _block_modules(self) -> list[Any]:
        return [self._modules[wiring.name] for wiring in self._runner.wirings]

    def _initialize_modules(self, feed: Feed) -> list[nn.Module]:
        """Return the blocks' modules, after running `feed` through them if any is still lazy."""
        refuse_hooks(self._models_hooks, "nn.Sequential")
        modules, runner = self._block_modules(), self._runner
        modes = {module: module.training for module in self.modules()}
        if any(map(_awaits_input, modes)):
            values = map_tensors(Tensor.clone, feed.inputs)
            try:
                self.eval()
                with torch.no_grad():
                    for index, wiring in enumerate(runner.wirings):
                        wiring.run(modules[index], values, runner.devices[index])
            finally:
                for module, training in modes.items():
                    module.training = training
        return modules


def _awaits_input(module: nn.Module) -> bool:
    """Return whether a lazy module has yet to make its weights."""
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()
