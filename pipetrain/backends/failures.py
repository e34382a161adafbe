"""How every backend words a frozen lane or a killed process, and carries an error elsewhere."""

import pickle
import signal


def frozen(who: str, timeout: float) -> str:
    return (
        f"{who} made no progress for {timeout:g} seconds. "
        "If one chunk really takes that long, raise --pipeline-timeout."
    )


def killed(who: str, number: int) -> str:
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{who} was killed by {name}.{hint}"


def portable(error: BaseException) -> BaseException:
    """A copy that another process can unpickle; not every error's class allows one."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
