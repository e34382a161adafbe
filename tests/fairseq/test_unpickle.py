"""Reading `.pt` files safely, in today's layout and in that from before torch 1.6."""

import argparse
import os
import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from pipetrain.errors import UserError
from pipetrain.interop.unpickle import unpickle


@pytest.fixture
def path(tmp_path):
    return tmp_path / "old.pt"


@pytest.fixture(params=[False, True], ids=["legacy", "zip"])
def save(request):
    return partial(torch.save, _use_new_zipfile_serialization=request.param)


def test_tensors_of_any_type_and_layout_come_back(path, save):
    whole = torch.arange(24.0).view(4, 6)
    tensors = [whole, whole.T, whole[1:, ::2], whole[2, 3], torch.empty(0), whole > 5]
    tensors += [whole.to(kind) for kind in (torch.half, torch.bfloat16, torch.long, torch.uint8)]
    args = argparse.Namespace(lr=[0.5], langs={"de"}, name="ü", raw=b"\xff")
    args.groups = defaultdict(list, a=[1])
    save([tensors, torch.nn.Parameter(whole), args, np.float64(27.5), np.ones(2)], path)
    found = unpickle(path)
    torch.testing.assert_close(found[:2], [tensors, whole], rtol=0, atol=0)
    assert (vars(found[2]), found[3]) == (vars(args), 27.5)


def test_nothing_in_it_is_executed(path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "executed"),)

    save({"model": MakesAFolder()}, path)
    with pytest.raises(UserError, match=r"old\.pt holds an object of type \w+\.mkdir"):
        unpickle(path)
    assert not (path.parent / "executed").exists()


def test_a_truncated_one_is_refused(path, save):
    save({"a": torch.ones(50), "b": torch.ones(70)}, path)
    full = path.read_bytes()
    for cut in [len(full) - 1, *random.Random(1).sample(range(len(full)), 40)]:
        path.write_bytes(full[:cut])
        with pytest.raises(UserError, match=r"old\.pt is truncated"):
            unpickle(path)
