"""Converting between our stacked weights and another tool's, by a family's table of names."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from torch import Tensor

from pipetrain.models.family import Family, PartSizes, WeightNames
from pipetrain.runtime.tensors import TensorSource, TensorSpec, split_into_pieces


def stack_weights(theirs: TensorSource, family: Family, group: str = "model") -> TensorSource:
    """Return another tool's tensors as the family's, under the keys `group/NAME`.

    A LookupError says what does not fit.
    """
    names, outline, part_sizes = family.weight_names(), family.outline(), family.part_sizes()
    expected = {
        part: part_spec.shape
        for name, spec in outline.items()
        for part, part_spec in _part_specs(name, spec, names, part_sizes).items()
    }
    for problem, parts in (
        ("has parameters that pipetrain's transformer lacks", theirs.specs.keys() - expected),
        ("lacks parameters that its settings call for", expected.keys() - theirs.specs.keys()),
    ):
        if parts:
            more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
            raise LookupError(f"{problem}: {', '.join(sorted(parts)[:3])}{more}")
    for part, wanted in expected.items():
        if (shape := theirs.specs[part].shape) != wanted:
            raise LookupError(f"has {part} of shape {shape}, but its settings call for {wanted}")

    def pieces(key: str) -> Iterator[Tensor]:
        name = key.removeprefix(f"{group}/")
        flat = (piece for part in names[name] for piece in theirs.pieces(part))
        return split_into_pieces(piece.to(outline[name].dtype) for piece in flat)

    return TensorSource({f"{group}/{name}": spec for name, spec in outline.items()}, pieces)


def unstack_weights(ours: TensorSource, names: WeightNames, part_sizes: PartSizes) -> TensorSource:
    """Return our `model/NAME` tensors as another tool's. Only a stacked one is ever held whole."""
    specs, places = dict[str, TensorSpec](), dict[str, tuple[str, int]]()
    for key, spec in ours.specs.items():
        parts = _part_specs(key.removeprefix("model/"), spec, names, part_sizes)
        specs |= parts
        starts = accumulate((part_spec.size for part_spec in parts.values()), initial=0)
        places |= {part: (key, start) for part, start in zip(parts, starts, strict=False)}

    def pieces(part: str) -> Iterator[Tensor]:
        key, start = places[part]
        if specs[part] == ours.specs[key]:
            return ours.pieces(key)
        return split_into_pieces([ours.read(key).flatten().narrow(0, start, specs[part].size)])

    return TensorSource(specs, pieces)


def select_tensors(source: TensorSource, old_keys: Mapping[str, str]) -> TensorSource:
    """Return some of the tensors under new keys. `old_keys` maps each new key to the old one."""
    specs = {new: source.specs[old] for new, old in old_keys.items()}
    return TensorSource(specs, lambda new: source.pieces(old_keys[new]))


def _part_specs(
    name: str, spec: TensorSpec, names: WeightNames, part_sizes: PartSizes
) -> dict[str, TensorSpec]:
    """Return the specs of the other tool's tensors that our weight `name` stacks."""
    if len(names[name]) == 1:
        return {names[name][0]: spec}
    parts = zip(names[name], part_sizes[name], strict=True)
    return {part: TensorSpec((rows, *spec.shape[1:]), spec.dtype) for part, rows in parts}
