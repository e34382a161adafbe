"""Groups by name, and sums over a link."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from pipetrain.planning.plan import Tie
from pipetrain.runtime.groups import Groups, LinkGroup, tie_group
from pipetrain.runtime.link import Mailbox


def test_an_unknown_name_lists_the_known_ones():
    groups = Groups()
    with pytest.raises(LookupError, match=r"'replicas'.*: none"):
        groups["replicas"]
    groups.declare("tie/output", object)
    groups.declare("tie/embedding", object)
    with pytest.raises(LookupError, match=r"'replicas'.*: tie/embedding, tie/output"):
        groups["replicas"]


def test_declaring_twice_gives_the_first_group_and_makes_no_other():
    groups = Groups()
    first = groups.declare("replicas", object)
    assert groups.declare("replicas", lambda: pytest.fail("made twice")) is first
    assert groups["replicas"] is first


def test_a_pickled_name_finds_the_group_of_whoever_resolves_it():
    name = tie_group(Tie("embedding", ("a.weight", "b.weight"), (0, 1)))
    for groups in Groups(), Groups():
        group = groups.declare(name, object)
        assert groups[pickle.loads(pickle.dumps(name))] is group


@pytest.mark.parametrize("piece_bytes", [10**6, 600])
def test_every_member_gets_the_sum_in_the_groups_order_to_the_bit(piece_bytes, monkeypatch):
    monkeypatch.setattr("pipetrain.runtime.groups._PIECE_BYTES", piece_bytes)
    lanes = [2, 0, 3]
    mailboxes = {lane: Mailbox() for lane in lanes}
    generator = torch.Generator().manual_seed(0)
    tensors = {lane: torch.randn(1000, generator=generator) for lane in lanes}
    once = tensors[2] + tensors[0] + tensors[3]

    def sum_twice(lane):
        link = SimpleNamespace(
            put=lambda to, key, value: mailboxes[to].put(key, value),
            take=lambda key: mailboxes[lane].take_any([key])[1],
        )
        for _ in range(2):
            LinkGroup("tie/embedding", lanes, lane, link).sum_(tensors[lane])

    with ThreadPoolExecutor(len(lanes)) as pool:
        list(pool.map(sum_twice, lanes))
    assert all(torch.equal(tensor, once + once + once) for tensor in tensors.values())
