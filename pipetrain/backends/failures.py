"""How every backend words a killed process, and carries an error to another process."""

import pickle
import signal

import torch


def describe_kill(who: str, number: int) -> str:
    """Return a sentence saying that the signal `number` killed `who`."""
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{who} was killed by {name}.{hint}"


def is_lost_connection(error: BaseException) -> bool:
    """Return whether talking to a rank failed. gloo's plain RuntimeErrors name its source file."""
    return isinstance(error, torch.distributed.DistError) or "gloo/" in str(error)


def picklable_error(error: BaseException) -> BaseException:
    """Return a copy that another process can unpickle, or else a RuntimeError with its repr."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
