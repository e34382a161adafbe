"""How every backend words a killed process, and carries an error elsewhere."""

import pickle
import signal

import torch


def killed(who: str, number: int) -> str:
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{who} was killed by {name}.{hint}"


def is_lost_connection(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, which name its source file."""
    return isinstance(error, torch.distributed.DistError) or "gloo/" in str(error)


def portable(error: BaseException) -> BaseException:
    """A copy that another process can unpickle; not every error's class allows one."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
