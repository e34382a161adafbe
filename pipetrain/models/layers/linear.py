"""A linear layer whose matrix may stack several projections."""

from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.models.layers.init import BERT_STD, init_parameter
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.stack import Stack
from pipetrain.runtime.context import Context


class Linear(nn.Module):
    """One product for several projections of the same input, such as queries, keys and values.

    `parts` gives each projection's name and number of outputs. The weights start as those of
    `nn.Linear` or, with `xavier_gain`, as Xavier's.
    """

    def __init__(
        self,
        stack: Stack,
        in_features: int,
        parts: dict[str, int],
        xavier_gain: float = 0,
        zero_bias: bool = False,
    ) -> None:
        super().__init__()
        self.parts, rows, is_bert = parts, sum(parts.values()), stack.init == "bert"
        self.part_sizes = dict.fromkeys(("weight", "bias"), tuple(parts.values()))
        """The rows of each part of each parameter, for optimisers that treat matrices as such."""
        bound = in_features**-0.5
        bias_bound = 0 if zero_bias or is_bert else bound
        if xavier_gain:
            bound = xavier_gain * (6 / (in_features + max(parts.values()))) ** 0.5
        self.weight = init_parameter(
            lambda w: w.normal_(std=BERT_STD) if is_bert else w.uniform_(-bound, bound),
            *(rows, in_features),
        )
        self.bias = None
        if stack.bias or not parts.keys().isdisjoint(stack.biased):
            self.bias = init_parameter(lambda b: b.uniform_(-bias_bound, bias_bound), rows)
        self.lora: LoRA | None = None

    @property
    def roles(self) -> tuple[str, ...]:
        """Each part's word in --lora-targets."""
        return tuple("ffn_in" if name == "ffn_gate" else name for name in self.parts)

    def forward(
        self,
        context: Context,
        x: ops.LinearInput,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """In decoding, the product can include a norm, a ReLU and the adding of a residual."""
        adapters = None if self.lora is None else self.lora.adapters()
        if context.is_decoding:
            return ops.decoding_linear(x, self.weight, self.bias, context, adapters, relu, residual)
        assert isinstance(x, Tensor) and residual is None and not relu
        if adapters is None:
            return ops.linear(x, self.weight, self.bias, context)
        return ops.adapted_linear(x, self.weight, self.bias, adapters, context)
