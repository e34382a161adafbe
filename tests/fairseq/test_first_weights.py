"""First weights come from other random numbers than fairseq's, but from the same distributions."""

import pytest
import torch

from tests.fairseq.parity import train
from tests.fairseq.test_reference import PIPELINED, PLAIN, TRACE, with_weights
from tests.toy import tensors


def distance(ours, theirs):
    """Kolmogorov and Smirnov's statistic for two samples of one size, times the root of it."""
    ours, theirs = ours.flatten().sort().values, theirs.flatten().sort().values
    points = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, points, right=True) - torch.searchsorted(
        theirs, points, right=True
    )
    return gaps.abs().max() / (2 * len(ours)) ** 0.5


def by_kind(weights):
    """The layers' tensors pooled, so that even biases make a sample."""
    kinds = {}
    for key, tensor in weights.items():
        name = ".".join(part for part in key.split(".") if not part.isdigit())
        kinds.setdefault(name, []).append(tensor.flatten())
    return {name: torch.cat(parts) for name, parts in kinds.items() if name.startswith("model/")}


@pytest.mark.parametrize(
    ("arch", "folder", "file"), [(PLAIN, "trace", "init.pt"), (PIPELINED, "pipeline", "model.pt")]
)
def test_each_kind_of_weight_starts_as_in_fairseq(reference_data, arch, folder, file, tmp_path):
    reference = reference_data / "fairseq-reference"
    first = with_weights(
        reference / folder / file, reference / folder / "init.safetensors", tmp_path
    )
    flags = f"{arch} {TRACE} --lr 0 --max-update 1".split()
    train(reference / "data-bin", tmp_path / "ours", *flags)
    train(reference / "data-bin", tmp_path / "theirs", *flags, "--finetune-from-model", first)
    ours, theirs = (by_kind(tensors(tmp_path / name)) for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert distance(ours[name], expected) < 1.95, name  # Chance exceeds this once in 1,000.
        assert (ours[name] == 0).sum() == (expected == 0).sum(), name
        spread = pytest.approx(expected.std().item(), rel=3 / len(expected) ** 0.5)
        assert ours[name].std() == spread, name
