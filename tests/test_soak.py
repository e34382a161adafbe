import random

from tests.soak import BACKENDS, soak


def test_a_run_that_is_killed_on_each_backend_ends_as_the_unbroken_one(tmp_path):
    soak(tmp_path, BACKENDS[::-1], ["training", "saving", "saving"], random.Random(1))
