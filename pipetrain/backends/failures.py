"""How backends word a killed process and a failed connection, and carry an error to another."""

import pickle
import signal

import torch


def describe_kill(who: str, number: int) -> str:
    """Return a sentence saying that the signal `number` killed `who`."""
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{who} was killed by {name}.{hint}"


def is_communication_error(error: BaseException) -> bool:
    """Return whether talking to a rank failed. gloo's plain RuntimeErrors name its source file."""
    if isinstance(error, torch.distributed.DistError) or is_nccl_error(error):
        return True
    return type(error) is RuntimeError and "gloo/" in str(error)


def is_nccl_error(error: BaseException) -> bool:
    """Return whether NCCL has reported the error. Some of torch's calls raise no DistError."""
    is_torchs = isinstance(error, torch.distributed.DistError) or type(error) is RuntimeError
    return is_torchs and "nccl error" in str(error).lower()


def describe_nccl_error(who: str, error: BaseException) -> str:
    """Return a message that begins with the cause, which NCCL gives last, and ends with advice."""
    summary, _, cause = str(error).partition("Last error:")
    parts = (" ".join(part.split()) for part in (cause, summary))
    if "shared memory" in cause or "/dev/shm" in cause:
        advice = (
            "NCCL needs room in /dev/shm. Give Docker --shm-size 1g, and a Kubernetes pod an "
            "emptyDir there with `medium: Memory`."
        )
    else:
        advice = "With NCCL_DEBUG=INFO in the environment, NCCL prints more."
    return "\n  ".join([f"NCCL failed in {who}:", *filter(None, parts), advice])


def picklable_error(error: BaseException) -> BaseException:
    """Return a copy that another process can unpickle, or else a RuntimeError with its repr."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
