"""What a later torch may take away is noticed before a run starts."""

import sys
from contextlib import closing

import pytest
from torch.distributed.pipelining import schedules, stage

from pipetrain.backends import native
from pipetrain.backends.native import torch_schedule
from pipetrain.errors import UserError
from tests.tiny import make_job, model_config

RUNTIME = schedules._PipelineScheduleRuntime


def test_a_torch_without_the_rpc_package_is_refused(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.rpc", None)
    for name in [name for name in sys.modules if name.startswith("pipetrain.backends.rpc")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("pipetrain.backends.rpc", None, raising=False)
    log = train("--pipeline-devices", "a/cpu,b/cpu", "--pipeline-balance", "3,3", status=2)
    assert "needs torch.distributed.rpc" in log and "native" in log


@pytest.mark.parametrize(
    ("owner", "name"), [(stage._PipelineStageBase, "get_bwd_send_ops"), (RUNTIME, "_load_csv")]
)
def test_a_missing_hook_is_refused_on_joining(owner, name, monkeypatch):
    for kind in owner.__mro__:
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    with pytest.raises(UserError, match=f"(?s){name}.*backend streams"), native.join(60):
        pass


@pytest.mark.parametrize(
    ("owner", "name", "changed", "named"),
    [
        (RUNTIME, "step", lambda self: None, "return_outputs"),
        (torch_schedule._Stage, "backward_one_chunk", lambda *_, **__: None, "have changed"),
        (torch_schedule._Stage, "_trains", lambda self, chunk: chunk == 0, "have changed"),
    ],
)
def test_a_hook_that_does_something_else_is_refused_before_the_first_update(
    owner, name, changed, named, monkeypatch
):
    job = make_job(model_config(layers=1), [3, 3], [0, 0])
    with native.join(60) as team:
        with closing(native.start(job, team)):
            monkeypatch.setattr(owner, name, changed)
        with pytest.raises(UserError, match=named):
            native.start(job, team)
