"""The batches of augmented pairs: their limits, their number, and what they depend on."""

import random

import pytest

from pipetrain.loading.batches import Loader
from tests.augmenting.showing import PAIRS, Run
from tests.data.corpora import write_corpus

BOTH = {"vocab_size": 600, "augment_case": 0.3, "subword_dropout": 0.2}


def tokens(batch):
    return sum(len(source) + len(target) for source, target in batch)


def test_without_the_flags_the_loader_is_the_plain_one(tmp_path):
    run = Run(tmp_path, vocab_size=600, augment_case=0, subword_dropout=0)
    assert type(run.loader) is Loader
    assert sorted(run.ids()) == sorted(run.plain_ids())


def test_batches_depend_on_the_seed_and_the_epoch_alone(tmp_path):
    whole = Run(tmp_path, **BOTH)
    epochs = [whole.batches(epoch) for epoch in (1, 2, 3)]
    assert Run(tmp_path, **BOTH).batches(3, done=7) == epochs[2][7:]
    assert sorted(whole.ids(1)) != sorted(whole.ids(2))
    assert sorted(Run(tmp_path, **BOTH, **{"common.seed": 2}).ids()) != sorted(whole.ids())


@pytest.mark.parametrize(
    "seed", [0, 5, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3, 4, 6, 7))]
)
def test_every_epoch_keeps_the_limits_and_has_as_many_batches(tmp_path, seed):
    rng = random.Random(seed)
    max_tokens, batch_size = rng.choice([(40, None), (300, None), (None, 16), (400, 12)])
    limit, multiple = rng.choice([24, 1024]), rng.choice([1, 8])
    run = Run(
        tmp_path,
        **BOTH | {"subword_dropout": rng.choice([0, 0.02, 0.5])},
        max_tokens=max_tokens,
        batch_size=batch_size,
        required_batch_size_multiple=multiple,
        **{"common.seed": seed, "model.max_target_positions": limit},
    )
    first, count = run.batches(), run.loader.count_batches(1)
    planned = max(tokens(cut(1)) for cut in run.loader.sample())
    assert planned == max(map(tokens, first))
    for epoch in range(1, 6):
        batches = run.batches(epoch)
        assert len(batches) == count == run.loader.count_batches(epoch)
        assert sum(map(len, batches)) == sum(len(target) <= limit for _, target in run.plain_ids())
        for batch in batches:
            longest = max(len(side) for pair in batch for side in pair)
            assert len(batch) * longest <= (max_tokens or 10**6)
            assert 0 < len(batch) <= (batch_size or 10**6)
            assert max(len(target) for _, target in batch) <= limit
            if batch_size:  # Such a batch has no other limit on its memory.
                assert tokens(batch) <= planned


def test_a_pair_that_an_epoch_repeats_is_drawn_anew_each_time(tmp_path):
    few = write_corpus(tmp_path / "few", train=[PAIRS[0]])
    many = write_corpus(tmp_path / "many", train=PAIRS[1:])
    corpora = [{"path": str(folder), "weight": 1} for folder in (few, many)]
    run = Run(tmp_path, corpora=corpora, vocab_size=600, subword_dropout=0.3)
    copies = [tuple(pair[0]) for pair in run.ids() if run.decode(pair) == PAIRS[0]]
    assert run.loader.pairs_per_part(1).tolist() == [150, 150]
    assert len(set(copies)) > 100
