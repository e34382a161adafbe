"""A Slurm cluster of one controller and three nodes, each on a host of its own."""

import os
import re
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.backends.runs import wait_for
from tests.cluster.hosts import network, require

ROOT = Path(__file__).parents[2]
NODES = ["node1", "node2", "node3"]
CONFIG = """
ClusterName=test
SlurmctldHost=controller
SlurmUser=root
AuthInfo=socket={folder}/munge/socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdTimeout=90
GresTypes=gpu
NodeName=node[1-3] CPUs=8 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=with-grace Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
"""`cred_expire` and `SlurmdTimeout` shorten the waits after a requeue and for a lost node."""


class Cluster:
    """Runs Slurm's commands on the controller. Jobs work in `folder`, and share one log."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{ROOT}/tests/cluster/slow_disk",
            "SAVE_SECONDS": str(folder / "save_seconds"),
        }

    def run(self, *words):
        return self.hosts["controller"].run(*words, env=self.environment).strip()

    def submit(self, *words):
        return self.run("sbatch", "--parsable", "--output=jobs.log", "--open-mode=append", *words)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", job))[1]

    def set_save_seconds(self, seconds):
        (self.folder / "save_seconds").write_text(str(seconds))

    @property
    def log(self):
        path = self.folder / "jobs.log"
        return path.read_text() if path.exists() else ""

    def has_ended(self, job):
        return job not in self.run("squeue", "--noheader", "--format=%i").split()

    def until(self, job, text):
        """Wait until the log has `text`."""
        wait_for(lambda: text in self.log or self.has_ended(job), within=900, pause=1)
        assert text in self.log, self.log

    def final_state(self, job):
        wait_for(lambda: self.has_ended(job), within=900, pause=1)
        return self.field(job, "JobState")


def start_munge(host, folder):
    """Start the daemon that signs Slurm's messages, in a folder that only this host sees."""
    host.run("mount", "-t", "tmpfs", "tmpfs", "munge")
    files = {"socket": "munge/socket", "pid-file": "munge/pid", "seed-file": "munge/seed"}
    files |= {"log-file": "munge/log", "key-file": "munge.key"}
    host.run("munged", "--force", *(f"--{flag}={folder}/{name}" for flag, name in files.items()))


@contextmanager
def slurm_cluster(folder):
    require("munged", "slurmctld", "slurmd", "sbatch")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for number in range(2):  # Slurm only counts them, and the jobs train on the CPU.
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge").mkdir()
    with network(["controller", *NODES], folder) as hosts:
        cluster = Cluster(hosts, folder)
        for host in hosts.values():
            start_munge(host, folder)
        hosts["controller"].start("slurmctld", "-D", env=cluster.environment)
        for node in NODES:
            hosts[node].start("slurmd", "-D", env=cluster.environment)
        wait_for(
            lambda: cluster.run("sinfo", "-h", "-p", "main", "-o", "%D %t") == "3 idle", pause=1
        )
        yield cluster
