"""A few updates under torch's CUDA sanitizer. Arguments: careful|careless GPUS PLACE..."""

import sys
import threading
from contextlib import closing, contextmanager, nullcontext

from torch.cuda._sanitizer import cuda_sanitizer
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from pipetrain.backends.streams.devices import Devices
from pipetrain.backends.streams.engine import StreamsEngine
from tests.gpu.layouts import gpu_job
from tests.tiny import curve

_one_at_a_time = threading.Lock()


class _Report(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with _one_at_a_time:
            return cuda_sanitizer.dispatch.__torch_dispatch__(operator, types, args, kwargs)


class Careful(Devices):
    """The sanitizer sees only the main thread's operators, so lanes report theirs to it."""

    @contextmanager
    def use(self, stream):
        with super().use(stream), nullcontext() if _get_current_dispatch_mode() else _Report():
            yield


class Careless(Careful):
    def wait(self, stream, event):
        pass


def main(manner, gpus, *places):
    assert cuda_sanitizer.enabled
    devices = {"careful": Careful, "careless": Careless}[manner]()
    job = gpu_job(gpus=int(gpus), places=places, recompute="except_last")
    with closing(StreamsEngine(job, devices)) as engine:
        curve(engine, updates=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
