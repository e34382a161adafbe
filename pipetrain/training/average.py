"""The mean of several checkpoints' weights."""

from collections.abc import Sequence

from pipetrain.errors import UserError
from pipetrain.training.checkpoint import Checkpoint
from pipetrain.training.models import check_same_model, open_model

_ADVICE = "Average checkpoints of one run."


def average(names: Sequence[str]) -> Checkpoint:
    """With the config and progress of the last one named, and no optimiser state."""
    last = open_model(names[-1])
    weights = last.weights
    shapes = {key: tensor.shape for key, tensor in weights.items()}
    sums = {key: t.double().clone() for key, t in weights.items() if t.is_floating_point()}
    codec = last.codec
    for name in names[:-1]:
        other = open_model(name)
        check_same_model(other.config.model, last.config.model, name, _ADVICE)
        codec = codec or other.codec
        same_words = not (codec and other.codec) or codec.same_vocabulary(other.codec)
        found = {key: tensor.shape for key, tensor in other.weights.items()}
        if found != shapes or not same_words:
            raise UserError(f"{name} and {names[-1]} differ in vocabulary or tensors. {_ADVICE}")
        for key, total in sums.items():
            total += other.tensors[key]
    weights |= {key: (total / len(names)).to(weights[key].dtype) for key, total in sums.items()}
    return Checkpoint(last.config, codec, last.progress, weights)
