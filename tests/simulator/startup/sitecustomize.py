"""Python imports this as it starts. It sets the simulator up if and when torch is imported."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        # torch looks for CUDA's hooks once, so the shim must be there first.
        libraries = Path(self.path).parent / "lib"
        ctypes.CDLL(libraries / "libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
        ctypes.CDLL(libraries / "libtorch_cpu.so")
        ctypes.CDLL(os.environ["SIMULATED_GPU_SHIM"])
        super().exec_module(module)

        sys.path.append(str(Path(__file__).parents[3]))
        from tests.simulator.installing import install

        install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
