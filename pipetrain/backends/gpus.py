"""Tells, before a run starts, whether torch can use its GPUs."""

import logging
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from pipetrain.errors import UserError

log = logging.getLogger(__name__)

_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
_FIRST_WITH_BF16 = 8, 0
# The cards that torch's published builds have kernels for, by compute capability.
_OLDEST_FOR_CUDA_12, _OLDEST_FOR_CUDA_13, _FIRST_PAST_CUDA_13 = (5, 0), (7, 5), (13, 0)


def check_gpus_usable(cpu_advice: str) -> None:
    """Raise if there are GPUs that torch cannot use, lest a cluster job run on the CPU instead.

    `cpu_advice` tells the user how to choose the CPU on purpose.
    """
    # torch counts GPUs through the driver's management library, which works without CUDA.
    if not (gpus := torch.cuda.device_count()):
        return
    if torch.cuda.is_available():
        if not any(map(_has_kernels, range(gpus))):
            check_kernels([0], cpu_advice)
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"this machine has {gpus} GPU(s), but torch {torch.__version__} cannot use them: "
            f"{_explain_cuda_error(str(error))}\n  To use the CPU instead, {cpu_advice}."
        ) from None


def check_kernels(gpus: Iterable[int], cpu_advice: str) -> None:
    """Raise if this build of torch has no kernels for one of the GPUs."""
    for gpu in gpus:
        if not _has_kernels(gpu):
            card = _properties(gpu)
            raise UserError(
                f"GPU {gpu}, a {card.name}, has compute capability {card.major}.{card.minor}, but "
                f"torch {torch.__version__} for CUDA {torch.version.cuda} has kernels only for "
                f"{', '.join(torch.cuda.get_arch_list())}.\n"
                f"  {_advise_on_build((card.major, card.minor))}\n"
                f"  To use the CPU instead, {cpu_advice}."
            )


def warn_of_emulated_bf16(gpus: Iterable[int]) -> None:
    """Warn if one of the GPUs has no units for bf16."""
    for gpu in gpus if _is_nvidia() else ():
        card = _properties(gpu)
        if (card.major, card.minor) < _FIRST_WITH_BF16:
            log.warning(
                f"GPU {gpu}, a {card.name}, has no bf16 units, so --bf16 saves memory on it but is "
                "slower than fp32. Use --fp16 instead, unless the model overflows in that."
            )
            return


def _has_kernels(gpu: int) -> bool:
    """Return False if torch surely cannot run on the GPU. That creates no context there."""
    if not _is_nvidia():
        return True
    targets = [_TARGET.fullmatch(name) for name in torch.cuda.get_arch_list()]
    card = _properties(gpu)
    return not targets or any(not t or _runs_on(t, (card.major, card.minor)) for t in targets)


def _is_nvidia() -> bool:
    """Return whether there are GPUs under CUDA. ROCm's numbers and targets follow other rules."""
    return torch.cuda.is_available() and not torch.version.hip


def _properties(gpu: int) -> Any:
    with warnings.catch_warnings():
        # On starting CUDA, torch warns of every card that it lacks kernels for, used or not.
        warnings.simplefilter("ignore", UserWarning)
        return torch.cuda.get_device_properties(gpu)


def _runs_on(target: re.Match[str], capability: tuple[int, int]) -> bool:
    """Return whether code for a target such as sm_80 or compute_90 runs on a card.

    A binary runs on the later cards of its major version, and the driver compiles PTX for any later
    card. The suffix `a` ties either to one capability, and `f` to its major version.
    """
    kind, major, minor, suffix = target.groups()
    built = int(major), int(minor)
    if suffix == "a":
        return capability == built
    is_portable = kind == "compute" and not suffix
    return capability >= built and (is_portable or capability[0] == built[0])


def _advise_on_build(capability: tuple[int, int]) -> str:
    """Return a sentence on the build of torch that has kernels for a card."""
    if capability < _OLDEST_FOR_CUDA_12:
        return "No published build of torch supports so old a card."
    if capability >= _FIRST_PAST_CUDA_13:
        return "Install the newest torch for the newest CUDA: see https://pytorch.org/get-started."
    cuda = "12.6" if capability < _OLDEST_FOR_CUDA_13 else "13.0"
    return f"Install a torch for CUDA {cuda}:\n  {_install_command(cuda)}"


def _install_command(cuda: str) -> str:
    index = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    return f"pip install --force-reinstall torch --index-url {index}"


def _explain_cuda_error(message: str) -> str:
    """Turn torch's error from starting CUDA into a cause and a remedy."""
    if not (old := re.search(r"too old \(found version (\d+)\)", message)):
        return f"{message.splitlines()[0]}\n  Check the NVIDIA driver with nvidia-smi."
    major, minor = divmod(int(old[1]) // 10, 100)
    remedy = "Update the driver"
    if major == 12:  # A driver runs every build of its own major version, and torch has none older.
        remedy += f", or install a torch for CUDA 12:\n  {_install_command('12.6')}"
    else:
        remedy += "."
    return (
        f"it is built for CUDA {torch.version.cuda}, and the NVIDIA driver supports only "
        f"CUDA {major}.{minor}.\n  {remedy}"
    )
