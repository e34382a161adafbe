"""A container engine with Compose, and a base image that needs no registry."""

import json
import os
import resource
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from tests.cluster.hosts import network, require, run

TORCH_VERSION = version("torch").partition("+")[0]


class Docker:
    """The Docker engine that is running, with its own storage and networks."""

    def __init__(self):
        self.isolation = {"networks": {"default": {"internal": True}}}
        """What a Compose file needs so that its containers reach only each other."""

    def run(self, *words):
        return run("docker", *words)

    def compose(self, *words):
        return run("docker", "compose", *words)

    def build(self, *options):
        self.compose(*options, "build")

    def stop(self, *options, service):
        self.compose(*options, "stop", service)

    def logs(self, container):
        return run("sh", "-c", f"docker logs {container} 2>&1")


class Podman:
    """podman with its storage in `folder`, and its containers and networks on `host`."""

    def __init__(self, host, folder):
        self.isolation = {}
        limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
        # podman would raise these limits, which root may not do everywhere.
        ulimits = [
            f"{name}={min(resource.getrlimit(kind)[1], 4096)}" for name, kind in limits.items()
        ]
        (folder / "containers.conf").write_text(
            f"[containers]\ndefault_ulimits = {json.dumps(ulimits)}\n"
            f'[engine]\nruntime = "runc"\ntmp_dir = "{folder}/tmp"\nevents_logger = "none"\n'
            f'[network]\nnetwork_backend = "netavark"\nnetwork_config_dir = "{folder}/networks"\n'
        )
        (folder / "storage.conf").write_text(
            '[storage]\ndriver = "overlay"\n'
            f'graphroot = "{folder}/root"\nrunroot = "{folder}/run"\n'
        )
        self._environment = os.environ | {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        }
        for state in ("/run/containers", "/run/netns"):
            host.run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", state)
        self._run = partial(host.run, env=self._environment)

    def run(self, *words):
        return self._run("podman", *words)

    def compose(self, *words):
        return self._run("podman-compose", *words)

    def build(self, *options):
        """Build outside the host's network, from which no package can be reached."""
        command = ["podman-compose", "--podman-build-args=--network=host", *options, "build"]
        run("unshare", "--mount", *command, env=self._environment)

    def stop(self, *options, service):
        # Older releases of podman-compose do not read stop_grace_period.
        self.compose(*options, "stop", "--timeout=600", service)

    def logs(self, container):
        return self._run("sh", "-c", f"podman logs {container} 2>&1")


@contextmanager
def container_engine(folder):
    """Yield Docker if its engine answers, and podman otherwise."""
    if shutil.which("docker") and _succeeds("docker info") and _succeeds("docker compose version"):
        yield Docker()
        return
    require("podman", "podman-compose", "runc", "iptables")
    try:
        with network(["podman"], folder) as hosts:
            yield Podman(hosts["podman"], folder)
    finally:
        shutil.rmtree(folder)  # The images take gigabytes.


def import_base_image(engine, name, folder):
    """Make an image of Debian with Python, which installs packages from where our pip does."""
    require("debootstrap")
    root, packages = folder / "root", "python3-venv,ca-certificates"
    debootstrap = ["debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", root]
    run("unshare", "--mount", *debootstrap)
    pip = [sys.executable, "-m", "pip"]
    wheel = ["--no-deps", "--python-version=3.11", f"torch=={TORCH_VERSION}"]
    run(*pip, "download", *wheel, "--dest", root / "wheels")
    settings = {"find-links": "/wheels"}
    if certificates := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        shutil.copy(certificates, root / "etc/pip.pem")
        settings["cert"] = "/etc/pip.pem"
    if index := os.environ.get("PIP_INDEX_URL"):
        settings["index-url"] = index
    lines = [f"{key} = {value}\n" for key, value in settings.items()]
    Path(root, "etc/pip.conf").write_text("".join(["[global]\n", *lines]))
    run("tar", "-C", root, "-cf", folder / "base.tar", ".")
    engine.run("import", folder / "base.tar", name)
    shutil.rmtree(folder)


def _succeeds(command):
    return subprocess.run(command.split(), capture_output=True).returncode == 0
