"""How every backend words a killed process, and carries an error elsewhere."""

import pickle
import signal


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
