"""How an engine's calls reach its workers."""

import pickle
from contextlib import closing

import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.runtime.values import tensors_in
from pipetrain.runtime.worker import Worker, WorkerCall
from tests.backends.puppets import puppet_job


class EchoWorker(Worker):
    def read(self, key, start):
        return key, start


def test_a_subclasss_override_runs_with_positional_and_keyword_arguments():
    with closing(StreamsEngine(puppet_job("cpu:0", "cpu:1"))) as engine:
        engine.workers[1].__class__ = EchoWorker
        key = "model/puppet0.weight"
        assert engine.call(Worker.read, key, start=0) == [torch.ones(1), (key, 0)]
        assert engine.call_lane(1, Worker.read, key="other", start=3) == ("other", 3)


def test_a_call_can_be_pickled_and_shows_its_tensors_to_a_link():
    call = pickle.loads(pickle.dumps(WorkerCall.of(Worker.write, "key", 0, piece=torch.ones(1))))
    assert call.name == "write" and tensors_in(call) == [torch.ones(1)]


@pytest.mark.parametrize("method", ["read", EchoWorker.read, lambda worker: None])
def test_only_a_method_of_worker_can_be_called(method):
    with pytest.raises(TypeError, match="only methods of Worker"):
        WorkerCall.of(method)
