"""Cards that torch has no kernels or no bf16 for, and the pinning of batches."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from pipetrain import Pipeline
from pipetrain.backends import load_backend
from pipetrain.backends.gpus import check_kernels
from pipetrain.backends.selection import place_training
from pipetrain.errors import UserError
from pipetrain.runtime.job import Chunk
from tests.backends.puppets import PinnedOrder, puppet_job
from tests.command import in_process, pipetrain
from tests.planning.test_host import config_of
from tests.toy import TOY

CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def machine(monkeypatch):
    """Return a function that gives torch a build's targets, and cards of these capabilities."""

    def install(targets, *capabilities, hip=None):
        def properties(gpu):
            major, minor = divmod(capabilities[gpu], 10)
            return SimpleNamespace(name=f"Card{capabilities[gpu]}", major=major, minor=minor)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.version, "hip", hip)

    return install


@pytest.mark.parametrize(
    ("targets", "capability"),
    [
        (CUDA_12_6, 61),
        (CUDA_13, 89),
        (CUDA_13, 103),
        (CUDA_13, 140),
        ("sm_70 compute_70", 90),
        ("sm_90a", 90),
        ("sm_100f", 103),
        ("", 70),
        ("sm_90 a_new_spelling", 70),
    ],
)
def test_a_card_that_may_have_kernels_is_accepted(targets, capability, machine):
    machine(targets, capability)
    assert check_kernels([0], "") is None


@pytest.mark.parametrize(
    ("targets", "capability", "advice"),
    [
        (CUDA_13, 70, "whl/cu126"),
        (CUDA_13, 60, "whl/cu126"),
        (CUDA_12_6, 120, "whl/cu130"),
        (CUDA_12_6, 37, "No published build"),
        (CUDA_12_6, 140, "the newest torch"),
        ("sm_86 compute_86", 80, "whl/cu130"),
        ("sm_100a compute_100a", 103, "whl/cu130"),
        ("compute_100f", 120, "whl/cu130"),
    ],
)
def test_any_other_is_refused_with_the_build_to_install(targets, capability, advice, machine):
    machine(targets, capability)
    with pytest.raises(UserError, match=f"(?s)GPU 0, a Card{capability}, .*{advice}"):
        check_kernels([0], "")


def test_rocm_is_not_judged_by_cudas_rules(machine, caplog):
    machine("sm_90", 70, hip="7.0")
    assert place_training(config_of("--bf16")).places[0].kind == "cuda"
    assert not caplog.records


@pytest.mark.parametrize("backend", ["streams", "native", "rpc"])
def test_every_command_is_refused_at_its_start(backend, machine, toy, toy_run, tmp_path):
    machine(CUDA_13, 70, 70)
    split = ["--pipeline-backend", backend, "--pipeline-devices", "0,1"]
    files = ["--input", toy / "test.de"]
    for command in (
        ["train", toy, *TOY, "common.cpu=false", "--save-dir", tmp_path / "run"],
        ["translate", "--path", toy_run, *files],
        ["score", "--path", toy_run, *files, "--reference", toy / "test.en"],
        ["evaluate", "--path", toy_run],
    ):
        shown = in_process(*command, *split, status=2).stderr
        assert all(words in shown for words in ["capability 7.0", "whl/cu126", "add --cpu"])
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="whl/cu126"):
        Pipeline([torch.nn.Tanh()])


def test_only_the_cards_that_a_run_takes_count(machine):
    machine(CUDA_13, 80, 80, 61, 80)
    for flags in "--pipeline-devices 0,1,3", "--data-parallel 2", "--pipeline-devices 2 --cpu":
        assert place_training(config_of(*flags.split()))
    for flags in "--pipeline-devices 0,2", "--pipeline-devices 0,1 --data-parallel 2":
        with pytest.raises(UserError, match="GPU 2, a Card61"):
            place_training(config_of(*flags.split()))


@pytest.mark.parametrize(("capability", "warnings"), [(75, 1), (80, 0)])
def test_bf16_without_its_units_gets_one_warning(capability, warnings, machine, caplog):
    machine(CUDA_13, capability, capability)
    flags = ["--pipeline-devices", "0,1", "--pipeline-backend", "streams"]
    for precision in "--bf16", "--fp16":
        place_training(config_of(*flags, precision))
    assert caplog.text.count("has no bf16 units") == warnings


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.slow
def test_a_v100_is_refused_under_cuda_13_and_decodes_in_bf16_under_12(toy, toy_run):
    command = ["translate", "--path", toy_run, "--input", toy / "test.de", "--bf16"]
    assert "cu126" in pipetrain(*command, env={"SIMULATED_GPU": "V100,cuda=13.0"}, status=2).stderr
    done = pipetrain(*command, env={"SIMULATED_GPU": "V100"})
    assert "has no bf16 units" in done.stderr and len(done.stdout.splitlines()) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["streams", "native", pytest.param("rpc", marks=pytest.mark.slow)])
def test_a_lane_pins_its_batches_on_its_own_gpu(name):
    backend, gpu = load_backend(name), torch.cuda.device_count() - 1
    with (
        torch.cuda.device(0),
        backend.join(60) as team,
        closing(backend.start(puppet_job(f"cuda:{gpu}"), team)) as engine,
    ):
        assert engine.accumulate([[Chunk(PinnedOrder())]]).results["x"] == 100 + gpu
