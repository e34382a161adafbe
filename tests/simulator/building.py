"""Compiles the shim, and makes the environment in which Python starts with it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.simulator import SHIM_VARIABLE, is_active

HERE = Path(__file__).parent


class Unavailable(Exception):
    """This machine cannot simulate a GPU. The message says why."""


def simulated_environment():
    """Return this process's environment, changed so that a new Python has simulated GPUs."""
    if is_active():
        return dict(os.environ)
    paths = filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])
    return {**os.environ, SHIM_VARIABLE: str(build_shim()), "PYTHONPATH": os.pathsep.join(paths)}


def build_shim():
    """Return the shim's library, which is compiled once for each source and build of torch."""
    torch = Path(find_spec("torch").origin).parent
    if sys.platform != "linux":
        raise Unavailable("the simulated GPU needs Linux")
    if any((torch / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        raise Unavailable("the simulated GPU needs a CPU build of torch, and this one is for GPUs")

    source = HERE / "shim.cpp"
    digest = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache / "pipetrain-simulator" / f"{digest[:16]}.so"
    if library.exists():
        return library
    if not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs g++, which is not on the PATH")

    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", source, "-o", unfinished]
            command += [f"-I{torch}/include", f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(command, check=True)
            unfinished.replace(library)
    return library
