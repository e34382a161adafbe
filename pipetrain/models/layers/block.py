"""The base of the built-in blocks, which refuses code that would train wrongly without a word."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from pipetrain.models.layers.linear import Linear
from pipetrain.operators.dropouts import device_generator_is_seeded
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import quantized_in


class BlockModule(nn.Module):
    """A block whose `forward` serves training and decoding. Its first training pass is checked."""

    _is_checked = False

    def __call__(self, context: Context, *inputs: Any) -> Any:
        if context.dtype is not None:
            context.cast_together(self._linear_weights)
        if self._is_checked or not (self.training and torch.is_grad_enabled()):
            return super().__call__(context, *inputs)
        with _RefuseGlobalGenerator():
            result = super().__call__(context, *inputs)
        if not any(result is tensor for tensor in inputs):  # LayerDrop has not skipped the block.
            self._check_gradients(result if isinstance(result, tuple) else [result], inputs)
            self._is_checked = True
        return result

    @cached_property
    def _linear_weights(self) -> list[Tensor]:
        """The weights that are used in the context's precision."""
        layers = (layer for layer in self.modules() if isinstance(layer, Linear))
        packed = {part for matrix in quantized_in([self]) for part in matrix.parameters()}
        return [weight for layer in layers for weight in layer.parameters() if weight not in packed]

    def prefill(self, context: Context, *inputs: Any) -> Any:
        """Run on the prompts of a batch, with `context.caches` to fill."""
        return self(context, *inputs)

    def step(self, context: Context, *inputs: Any) -> Any:
        """Run on the newest token of each hypothesis. `context.data` is a `Step`."""
        return self(context, *inputs)

    def _check_gradients(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Raise an error if autograd's graph does not lead from the outputs to a trained weight."""
        seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
        pending: list[Any] = [tensor.grad_fn for tensor in outputs]
        reached = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                reached.update([getattr(node, "variable", None), *getattr(node, "weights", ())])
                pending += [parent for parent, _ in node.next_functions]
        missed = [n for n, p in self.named_parameters() if p.requires_grad and p not in reached]
        if missed:
            raise RuntimeError(
                f"{type(self).__name__} trains {', '.join(missed)}, but its output gives no "
                "gradient there. Use the weight in `forward` without detaching it, or freeze it."
            )


class _RefuseGlobalGenerator(TorchDispatchMode):
    """Refuses torch's global random generator, which a recomputation could not draw from again."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and not device_generator_is_seeded():
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            is_attention = any(a.name == "dropout_p" for a in func._schema.arguments)
            if given.get("dropout_p") if is_attention else given.get("generator") is None:
                raise RuntimeError(
                    f"a layer calls {func}, which draws from torch's global generator. Use the "
                    "layers' Dropout, or a generator that is seeded with `context.next_seed()`."
                )
        return func(*args, **kwargs)
