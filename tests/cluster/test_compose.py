"""The `Dockerfile` and `recipes/compose.yaml`, under Docker or podman."""

import re
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

from tests.backends.runs import wait_for
from tests.cluster.containers import TORCH_VERSION, container_engine, import_base_image
from tests.toy import history, tensors

RECIPE = Path(__file__).parents[2] / "recipes/compose.yaml"
NODES = ["node0", "node1"]
NAME = f"pipetrain-test-{uuid.uuid4().hex[:8]}"
BASE, *IMAGES = (f"localhost/{NAME}-{kind}" for kind in ["base", *NODES])
TORCHRUN = (
    "torchrun --nnodes=2 --node-rank={} --master-addr=node0 "
    "-m pipetrain train --config demo --pipeline-devices 0,1"
)
"""The command as `recipes/kubernetes.yaml` starts it."""


class Project:
    """The recipe as it is, but for its base image, its names and a disk that can be made slow."""

    def __init__(self, engine, folder, under_torchrun=False):
        self.engine, self.folder, self._name = engine, folder, f"{NAME}-{folder.name}"
        shutil.copytree(Path(__file__).with_name("slow_disk"), folder / "slow_disk")
        self.set_save_seconds(0)
        arguments = {"BASE": BASE, "TORCH_INDEX": "", "TORCH_VERSION": TORCH_VERSION}
        services = {
            node: {
                "build": {"args": arguments},
                "image": image,
                "container_name": self.container(node),
                "environment": {"PYTHONPATH": "/slow_disk", "SAVE_SECONDS": "/slow_disk/seconds"},
                "volumes": [f"{folder}/slow_disk:/slow_disk"],
            }
            for node, image in zip(NODES, IMAGES, strict=True)
        }
        if under_torchrun:
            for rank, node in enumerate(NODES):
                services[node]["command"] = TORCHRUN.format(rank)
        changes = {"services": services} | engine.isolation
        (folder / "changes.yaml").write_text(yaml.safe_dump(changes))
        self.options = ["-p", self._name, "-f", RECIPE, "-f", folder / "changes.yaml"]

    def container(self, node):
        return f"{self._name}-{node}"

    def set_save_seconds(self, seconds):
        (self.folder / "slow_disk/seconds").write_text(str(seconds))

    def log(self, node="node0"):
        return self.engine.logs(self.container(node))

    def states(self):
        state = "--format={{.State.Status}} {{.State.ExitCode}}"
        return self.engine.run("inspect", state, *map(self.container, NODES)).splitlines()

    def until(self, condition):
        try:
            wait_for(condition, within=900, pause=1)
        except AssertionError:
            pytest.fail("\n".join([*self.states(), *map(self.log, NODES)]))

    @contextmanager
    def up(self):
        try:
            self.engine.compose(*self.options, "up", "--detach", "--no-build")
            yield
        finally:
            self.engine.compose(*self.options, "down", "--volumes", "--timeout=1")

    def finish(self):
        """Wait until both containers have ended well, and return a copy of the run's folder."""
        self.until(lambda: self.states() == ["exited 0"] * 2)
        run = f"{self.container('node0')}:/workspace/checkpoints/demo"
        self.engine.run("cp", run, self.folder / "run")
        return self.folder / "run"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Yield an engine that has built the recipe's images."""
    with container_engine(tmp_path_factory.mktemp("engine")) as engine:
        import_base_image(engine, BASE, tmp_path_factory.mktemp("base"))
        try:
            engine.build(*Project(engine, tmp_path_factory.mktemp("build")).options)
            engine.run("inspect", *IMAGES)  # podman-compose hides a failure.
            yield engine
        finally:
            engine.run("rmi", "--force", *IMAGES, BASE)


@pytest.fixture(scope="module")
def unbroken(engine, tmp_path_factory):
    project = Project(engine, tmp_path_factory.mktemp("unbroken"))
    with project.up():
        return project.finish()


@pytest.mark.parametrize("under_torchrun", [False, True])
@pytest.mark.parametrize("node", NODES)
def test_a_stopped_container_saves_and_the_job_resumes(
    engine, unbroken, node, under_torchrun, tmp_path_factory
):
    project = Project(engine, tmp_path_factory.mktemp("stopped"), under_torchrun)
    project.set_save_seconds(35)  # Longer than Docker and torchrun wait by default.
    with project.up():
        project.until(lambda: "| loss" in project.log())
        engine.stop(*project.options, service=node)
        project.until(lambda: "stopped by SIGTERM" in project.log())
        project.set_save_seconds(0)
        engine.compose(*project.options, "start", node)
        run, log = project.finish(), project.log()
    stopped = re.findall(r"stopped by SIGTERM after update (\d+)", log)
    assert stopped == re.findall(r"resuming from .* after update (\d+)", log), log
    assert history(run) == history(unbroken)
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)


def test_torch_leaves_triton_alone_in_the_image_which_has_no_compiler(engine):
    pytest.importorskip("torch._native")
    code = "from torch._native.common_utils import *; print(check_native_jit_disabled())"
    assert engine.run("run", "--rm", "--network=none", IMAGES[0], "python", "-c", code) == "True\n"
