"""How ranks find each other: under our own launcher, torchrun or srun."""

import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from pipetrain.errors import RunError, UserError
from pipetrain.system.environment import is_single_host, launched_world_size

FOLDER = "PIPETRAIN_LAUNCH_FOLDER"
"""Set by our launcher to a private folder for the store."""

_LOOPBACK = "127.0.0.1"
_SLOWEST_START = 120.0  # Seconds. One host may import torch much later than another.


@dataclass(frozen=True)
class Rendezvous:
    """The store that the ranks share, this process's rank, and the number of ranks."""

    store: dist.Store
    rank: int
    size: int


def meet_ranks(timeout: float) -> Rendezvous:
    """Connect to the ranks' store: a file under our launcher, or TCP under torchrun or srun.

    Ranks that are all on one host listen only on loopback.
    """
    size, folder = launched_world_size(), os.environ.get(FOLDER)
    if folder or not size or is_single_host():
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if not size:
        return Rendezvous(dist.HashStore(), 0, 1)
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    patience = timedelta(seconds=max(timeout, _SLOWEST_START))
    if folder:
        store = dist.FileStore(str(Path(folder, "store")))
        store.set_timeout(patience)
        return Rendezvous(store, rank, size)
    host, port = master_address(os.environ)
    try:
        # torchrun usually serves the store itself, at an address of its own choice.
        if is_single_host() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            host = _LOOPBACK
            shared = _loopback_store(int(port), rank, size, patience)
        else:
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
            shared, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience))
        return Rendezvous(_fresh_prefix_store(shared, rank, size, patience), rank, size)
    except (dist.DistError, OSError) as error:
        raise RunError(
            f"rank {rank} of {size} could not meet the others at {host}:{port}: "
            + str(error).partition("\n")[0]
        ) from None


def master_address(environment: Mapping[str, str]) -> tuple[str, str]:
    """Return MASTER_ADDR and MASTER_PORT, or a Slurm step's first node and a port for its job."""
    host, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    if nodes := environment.get("SLURM_STEP_NODELIST"):
        host = host or re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
        step = int(environment["SLURM_JOB_ID"]) * 8 + int(environment.get("SLURM_STEP_ID", 0))
        port = port or str(20000 + step % 10000)
    if not host or not port:
        raise UserError(
            "the environment says that this is one of several ranks, but MASTER_ADDR and "
            "MASTER_PORT are not both set.\n  Set them to the host of rank 0 and a free port "
            "there, or unset RANK and WORLD_SIZE."
        )
    return host, port


def _loopback_store(port: int, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Connect to a store that rank 0 serves on loopback. torch would listen on every interface."""
    listener = None if rank else socket.create_server((_LOOPBACK, port)).detach()
    return dist.TCPStore(_LOOPBACK, port, size, not rank, patience, master_listen_fd=listener)


def _fresh_prefix_store(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Wait for every rank, and return a part of the store that no earlier attempt has used.

    torchrun keeps its store across restarts, and its count of them can differ between hosts. So
    each rank asks under a name never used before, and rank 0 answers with its own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"pipetrain/asks/{rank}", name)
        name = store.get(f"pipetrain/answer/{name}").decode()
        store.add(f"pipetrain/came/{name}", 1)
    else:
        deadline = time.monotonic() + patience.total_seconds()
        while (came := 1 + store.add(f"pipetrain/came/{name}", 0)) < size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {came} came in {patience.total_seconds():g} seconds")
            for asker in store.multi_get([f"pipetrain/asks/{other}" for other in range(1, size)]):
                store.set(f"pipetrain/answer/{asker.decode()}", name)
            time.sleep(0.05)
    return dist.PrefixStore(f"pipetrain/{name}", store)
