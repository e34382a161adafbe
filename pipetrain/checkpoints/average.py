"""The mean of several checkpoints' weights."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pipetrain.checkpoints.fit import check_same_model
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.errors import UserError
from pipetrain.runtime.tensors import TensorSource

_ADVICE = "Average checkpoints of one run."


def average(named: Sequence[tuple[str, Checkpoint]]) -> Checkpoint:
    """With the config and progress of the last one, and no optimiser state.

    Each piece of the mean is worked out when it is read.
    """
    *others, (last_name, last) = named
    specs, tokenizer = last.weights.specs, last.tokenizer
    shapes = {key: spec.shape for key, spec in specs.items()}
    for name, other in others:
        check_same_model(other.config.model, last.config.model, name, _ADVICE)
        tokenizer = tokenizer or other.tokenizer
        same_words = not (tokenizer and other.tokenizer) or tokenizer.same_vocabulary(
            other.tokenizer
        )
        if {
            key: spec.shape for key, spec in other.weights.specs.items()
        } != shapes or not same_words:
            raise UserError(f"{name} and {last_name} differ in vocabulary or tensors. {_ADVICE}")

    def pieces(key: str) -> Iterator[Tensor]:
        readers = [other.tensors.pieces(key) for _, other in others]
        for piece in last.tensors.pieces(key):
            if piece.is_floating_point():
                total = sum((next(reader) for reader in readers), piece.double())
                piece = (total / len(named)).to(piece.dtype)
            yield piece

    return Checkpoint(last.config, tokenizer, last.progress, TensorSource(specs, pieces))
