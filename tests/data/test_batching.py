import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.data.corpora.batching import epoch_order, make_batches
from pipetrain.data.opening import open_corpus
from tests.data.corpora import de_en


@pytest.mark.parametrize(
    "name", ["4096_mult8_seed1", "4096_mult8_seed42_bsz100", "512_mult1_seed1", "512_mult8_seed1"]
)
def test_the_batches_are_fairseqs(reference_data, name):
    folder = reference_data / "fairseq-reference"
    expected = json.loads((folder / f"batches/max_tokens{name}.json").read_text())
    train = open_corpus(de_en(folder / "data-bin"), ["train"]).splits["train"]
    batches = make_batches(
        train.source.sizes,
        train.target.sizes,
        keep=np.ones(len(train), bool),
        max_tokens=expected["max_tokens"],
        batch_size=expected["batch_size"],
        multiple=expected["required_batch_size_multiple"],
        seed=expected["seed"],
    )
    assert [batch.tolist() for batch in batches] == expected["unshuffled"]
    for epoch in (1, 2):
        order = epoch_order(len(batches), expected["seed"], epoch)
        assert [set(batches[index]) for index in order] == list(map(set, expected[f"epoch{epoch}"]))


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30), st.booleans()), max_size=60),
    st.none() | st.integers(1, 200),
    st.none() | st.integers(1, 20),
    st.integers(1, 8),
)
def test_each_kept_pair_is_in_one_batch_within_the_limits(pairs, max_tokens, batch_size, multiple):
    source, target, keep = np.array(pairs, dtype=int).reshape(-1, 3).T
    limits = {"max_tokens": max_tokens, "batch_size": batch_size, "multiple": multiple}
    batches = make_batches(source, target, keep=keep > 0, seed=1, **limits)
    assert sorted(index for batch in batches for index in batch) == np.flatnonzero(keep).tolist()
    for batch in batches:
        padded = len(batch) * max(source[batch].max(), target[batch].max())
        assert len(batch) == 1 or padded <= (max_tokens or padded)
        assert len(batch) <= (batch_size or len(batch))
        assert len(batch) < multiple or len(batch) % multiple == 0
