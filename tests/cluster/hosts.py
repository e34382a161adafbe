"""Hosts made of Linux namespaces, on a network that nothing else reaches."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

NETWORK = "198.51.100"


def require(*programs):
    """Skip the test unless it runs as root and finds these programs."""
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("needs root")


def run(*words, **options):
    """Run a command that must succeed, and return its standard output."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout}{done.stderr}"
    return done.stdout


class Host:
    """A host with its own name, network, mounts and processes."""

    def __init__(self, name, address, folder):
        self.name, self.address, self._folder, self._daemons = name, address, folder, []
        # The first process waits on a pipe from pytest, so the host cannot outlive the test.
        unshare = "unshare --net --uts --mount-proc --pid --kill-child bash -c"
        self._unshare = psutil.Popen(
            [*unshare.split(), "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        if not self._unshare.stdout.readline():
            pytest.skip(f"cannot make namespaces: {self._unshare.communicate()[1].decode()}")
        self.pid = self._unshare.children()[0].pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]

    def run(self, *words, **options):
        return run(*self._enter, "env", "-C", self._folder, *words, **options)

    def start(self, *words, **options):
        """Start a daemon, with its output in a log in the hosts' folder."""
        with (self._folder / f"{self.name}-{words[0]}.log").open("ab") as log:
            command = [*self._enter, "env", "-C", self._folder, *words]
            self._daemons.append(
                subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
            )

    def close(self):
        """End every process of this host."""
        with suppress(ValueError):
            self._unshare.communicate()
        for daemon in self._daemons:
            daemon.wait()


@contextmanager
def network(names, folder):
    """Yield hosts by name. They know each other's names, and work in `folder`."""
    require("unshare", "nsenter", "ip")
    addresses = {name: f"{NETWORK}.{number}" for number, name in enumerate(names, 1)}
    known = {"localhost": "127.0.0.1"} | addresses
    (folder / "hosts").write_text("".join(f"{known[name]} {name}\n" for name in known))
    (folder / "nsswitch.conf").write_text("hosts: files\n")  # There is no name server.
    with ExitStack() as stack:
        hosts = {}
        for name in ["switch", *names]:
            hosts[name] = Host(name, addresses.get(name), folder)
            stack.callback(hosts[name].close)
        switch = hosts.pop("switch")
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        for name, host in hosts.items():
            cable = f"{name} netns {switch.pid} type veth peer eth0 netns {host.pid}"
            run("nsenter", f"--target={switch.pid}", "--net", "ip", "link", "add", *cable.split())
            switch.run("ip", "link", "set", name, "master", "switch", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("eth0", "lo"):
                host.run("ip", "link", "set", interface, "up")
            host.run("hostname", name)
            for file in ("hosts", "nsswitch.conf"):
                host.run("mount", "--bind", file, f"/etc/{file}")
        yield hosts
