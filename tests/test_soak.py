import random

import pytest

from tests.soak import BACKENDS, soak


@pytest.mark.slow
def test_a_run_that_is_killed_on_each_backend_ends_as_the_unbroken_one(tmp_path):
    moments = ["training", "streaming", "saving"]
    soak(tmp_path, "transformer", BACKENDS[::-1], moments, random.Random(1))
