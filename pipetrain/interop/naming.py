"""Reading a family's table of weight names, in both directions."""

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


def unstacked(ours: TensorSource, names: WeightNames) -> TensorSource:
    """Our `model/NAME` tensors as another tool's. Only a stacked one is ever held whole."""
    specs, places = {}, {}
    for key, spec in ours.specs.items():
        parts = names[key.removeprefix("model/")]
        for index, part in enumerate(parts):
            specs[part] = Spec((spec.shape[0] // len(parts), *spec.shape[1:]), spec.dtype)
            places[part] = key, index, len(parts)

    def pieces(part: str) -> Iterator[Tensor]:
        key, index, count = places[part]
        if count == 1:
            return ours.pieces(key)
        return as_pieces([ours.read(key).chunk(count)[index].flatten()])

    return TensorSource(specs, pieces)


def renamed(source: TensorSource, keys: Mapping[str, str]) -> TensorSource:
    """Only the tensors that are the values of `keys`, under their keys."""
    specs = {new: source.specs[old] for new, old in keys.items()}
    return TensorSource(specs, lambda new: source.pieces(keys[new]))
