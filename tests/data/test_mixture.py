"""The pairs that the loader really gives, counted."""

import random
from collections import Counter

import pytest

from pipetrain.config import ConfigRequest
from pipetrain.data.training_data import open_training_data
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task


def write(folder, count, split="train"):
    """Each source is one word, which names its corpus and its line."""
    folder.mkdir(exist_ok=True)
    lines = "".join(f"{folder.name}:{split}:{line}\n" for line in range(count))
    (folder / f"{split}.de").write_text(f"{lines}\n")  # And a blank pair, which has no share.
    (folder / f"{split}.en").write_text("x\n" * count + "\n")
    return str(folder)


def epochs(count, seed=1, **data):
    """The sources of each epoch, in order."""
    data |= {"source_lang": "de", "target_lang": "en", "bpe": "none", "batch_size": 16}
    flags = {f"data.{key}": value for key, value in data.items()}
    config = ConfigRequest.read(flags=flags).config()
    config.common.seed = seed
    opened = open_training_data(config.data, False, None)
    loader = Loader(opened.mixture, Task(config, opened.tokenizer), training=True)
    loader.task.__dict__["make_chunks"] = lambda sources, *_: sources
    return [
        [
            opened.tokenizer.decode_source(source)
            for (batch,) in loader.epoch(epoch, 0, 1, 1)
            for source in batch
        ]
        for epoch in range(1, count + 1)
    ]


def per_corpus(sources):
    return Counter(source.partition(":")[0] for source in sources)


@pytest.mark.parametrize(
    ("weights", "temperature", "expected"),
    [
        ([None, None], 1, [360, 40]),
        ([None, None], 2, [300, 100]),
        ([1, 3], 1, [100, 300]),
        ([3, None], 1, [300, 100]),
        ([9, 1], 2, [300, 100]),
        ([None, None], 1e-9, [400, 0]),
    ],
)
def test_shares_follow_weights_sizes_and_temperature(tmp_path, weights, temperature, expected):
    paths = write(tmp_path / "a", 360), write(tmp_path / "b", 40)
    entries = [{"path": p, "weight": w} for p, w in zip(paths, weights, strict=True)]
    for epoch in epochs(2, corpora=entries, sampling_temperature=temperature):
        assert [per_corpus(epoch)[name] for name in "ab"] == expected


@pytest.mark.parametrize("seed", range(8))
def test_any_mixture_keeps_its_shares_and_shows_all_pairs_equally_often(tmp_path, seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 60) for name in "abcd"[: rng.randint(2, 4)]}
    weights = {name: rng.uniform(0.01, 5) for name in sizes}
    entries = [{"path": write(tmp_path / n, sizes[n]), "weight": weights[n]} for n in sizes]
    seen = Counter(source for epoch in epochs(5, seed, corpora=entries) for source in epoch)
    for name, size in sizes.items():
        counts = [seen[f"{name}:train:{line}"] for line in range(size)]
        due = 5 * sum(sizes.values()) * weights[name] / sum(weights.values())
        assert abs(sum(counts) - due) <= 0.5 and max(counts) - min(counts) <= 1


def test_the_seed_alone_decides_the_order_and_batches_are_mixed(tmp_path):
    entries = [
        {"path": write(tmp_path / name, 64), "weight": w} for name, w in [("a", 1), ("b", 2)]
    ]
    one, again, other = (epochs(2, seed, corpora=entries) for seed in (1, 1, 2))
    assert one == again and set(one[0]) != set(other[0]) and set(one[0]) != set(one[1])
    assert len(per_corpus(one[0][:16])) == 2


def test_folders_take_turns_and_each_joins_its_shards(tmp_path):
    first, second = write(tmp_path / "a", 5), write(tmp_path / "b", 3)
    write(tmp_path / "a", 2, "train1"), write(tmp_path / "a", 2, "train3")
    one, two, three = map(Counter, epochs(3, path=f"{first}:{second}", upsample_primary=4))
    joined = {f"a:train:{n}": 4 for n in range(5)} | {f"a:train1:{n}": 1 for n in range(2)}
    assert one == three == joined and two == {f"b:train:{n}": 1 for n in range(3)}
