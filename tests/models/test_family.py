"""What a new family gets from one subclass and one line in the table."""

from types import SimpleNamespace

import numpy as np
import pytest

from pipetrain.errors import UserError
from pipetrain.models.families import FAMILIES
from pipetrain.models.task import Task, check_balance, ensemble_job
from pipetrain.models.transformer import TransformerFamily
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.schema import Config
from tests import tiny

PLACES = [Place("cpu")]


@pytest.fixture
def task_with(monkeypatch):
    """Return a function that registers a subclass with the given attributes, and makes its task."""

    def make(**attributes):
        monkeypatch.setitem(FAMILIES, "new", type("New", (TransformerFamily,), attributes))
        return task_of("new")

    return make


def task_of(arch):
    config = Config(model=tiny.model_config(arch=arch))
    return Task(config, SimpleNamespace(vocabulary=tiny.VOCABULARY))


def test_a_family_packs_its_own_chunks(task_with):
    task = task_with(make_chunks=lambda self, *arguments: [arguments])
    assert task.make_chunks("sources", "targets", 3) == [("sources", "targets", 3, task.objective)]
    assert task.make_chunks("sources", "targets", 3, False) == [("sources", "targets", 3, None)]


def test_only_training_chunks_hold_the_objectives_views():
    task = task_of("transformer")
    task.config.optimization.rdrop_alpha = 1.0
    pairs = tiny.random_pairs(np.random.default_rng(0), 6)
    for training, views in [(True, 2), (False, 1)]:
        chunks = task.make_chunks(*pairs, 3, training)
        assert [chunk.views for chunk in chunks] == [views] * 3
        assert sum(chunk.sentences for chunk in chunks) == 6 * views


@pytest.mark.parametrize("can_start_empty", [False, True])
@pytest.mark.parametrize("is_thread_safe", [False, True])
def test_a_job_follows_each_capability(task_with, can_start_empty, is_thread_safe):
    task = task_with(can_start_empty=can_start_empty, is_thread_safe=is_thread_safe)
    balance = [len(task.blocks())]
    alone = task.job(make_plan(task.blocks(), balance, PLACES), will_load=True)
    together = ensemble_job([task_of("transformer"), task], balance, PLACES)
    for job in (alone, together):
        assert (job.starts_empty, job.thread_safe) == (can_start_empty, is_thread_safe)


def test_a_balance_is_checked_early_only_against_an_outline(task_with):
    config = task_with().config
    config.pipeline.balance = [1, 1]
    with pytest.raises(UserError, match="covers 2 blocks"):
        check_balance(config, 2)
    task_with(has_outline=False)
    check_balance(config, 2)


def test_tuning_is_refused_where_the_family_cannot_be_tuned(task_with):
    task = task_with(can_be_tuned=False)
    task.config.model.lora_rank = 2
    with pytest.raises(UserError, match="--lora-rank and --quantize are for"):
        task.blocks()
