"""Tells a machine without GPUs from one whose GPUs torch cannot use."""

import re

import torch

from pipetrain.errors import UserError


def check_gpus_usable(cpu_advice: str) -> None:
    """Raise if there are GPUs that torch cannot use, lest a cluster job run on the CPU instead.

    `cpu_advice` tells the user how to choose the CPU on purpose.
    """
    # torch counts GPUs through the driver's management library, which works without CUDA.
    if torch.cuda.is_available() or not (gpus := torch.cuda.device_count()):
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"this machine has {gpus} GPU(s), but torch {torch.__version__} cannot use them: "
            f"{_explain_cuda_error(str(error))}\n  To use the CPU instead, {cpu_advice}."
        ) from None


def _explain_cuda_error(message: str) -> str:
    """Turn torch's error from starting CUDA into a cause and a remedy."""
    if not (old := re.search(r"too old \(found version (\d+)\)", message)):
        return f"{message.splitlines()[0]}\n  Check the NVIDIA driver with nvidia-smi."
    major, minor = divmod(int(old[1]) // 10, 100)
    remedy = "Update the driver"
    if major == 12:  # A driver runs every build of its own major version, and torch has none older.
        remedy += (
            ", or install a torch for CUDA 12:\n  pip install --force-reinstall torch "
            "--index-url https://download.pytorch.org/whl/cu126"
        )
    else:
        remedy += "."
    return (
        f"it is built for CUDA {torch.version.cuda}, and the NVIDIA driver supports only "
        f"CUDA {major}.{minor}.\n  {remedy}"
    )
