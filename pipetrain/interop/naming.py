"""Reading a family's table of weight names."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from pipetrain.models.family import WeightNames
from pipetrain.runtime.tensors import Spec, TensorSource, as_pieces


def stacked(
    theirs: TensorSource, names: WeightNames, outline: Mapping[str, Spec], group: str = "model"
) -> TensorSource:
    """Another tool's tensors as ours, under `group/NAME`. A LookupError says what does not fit."""
    expected = {part for name in outline for part in names[name]}
    for problem, found in (
        ("has parameters that pipetrain's transformer lacks", theirs.specs.keys() - expected),
        ("lacks parameters that its settings call for", expected - theirs.specs.keys()),
    ):
        if found:
            more = f" and {len(found) - 3} more" if len(found) > 3 else ""
            raise LookupError(f"{problem}: {', '.join(sorted(found)[:3])}{more}")
    for name, spec in outline.items():
        wanted = (spec.shape[0] // len(names[name]), *spec.shape[1:])
        for part in names[name]:
            if (shape := theirs.specs[part].shape) != wanted:
                raise LookupError(
                    f"has {part} of shape {shape}, but its settings call for {wanted}"
                )

    def pieces(key: str) -> Iterator[Tensor]:
        name = key.removeprefix(f"{group}/")
        parts = (piece for part in names[name] for piece in theirs.pieces(part))
        return as_pieces(part.to(outline[name].dtype) for part in parts)

    return TensorSource({f"{group}/{name}": spec for name, spec in outline.items()}, pieces)
