"""What torchrun, Slurm or pipetrain's own launcher has told this process."""

import os
from pathlib import Path

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


def launched_world_size() -> int:
    """Return how many processes torchrun or srun started for this command; 0 without either."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    # A batch script has SLURM_NTASKS too, but only srun starts a step with several tasks.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 and not _in_interactive_srun() else 0


def is_single_host() -> bool:
    """Return whether torchrun or srun says that it started every rank on this host."""
    ranks = str(launched_world_size())
    step = os.environ.get("SLURM_STEP_NUM_NODES"), os.environ.get("SLURM_STEP_NUM_TASKS")
    return os.environ.get("LOCAL_WORLD_SIZE") == ranks or step == ("1", ranks)


def _in_interactive_srun() -> bool:
    """Return whether this was typed into `srun --pty bash`, where only the first task runs it."""
    if "SLURM_PTY_PORT" not in os.environ or not is_first_rank():
        return False
    import psutil

    try:
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):
        return True
    # A script, or a command after -c, runs in every task.
    is_interactive = all(argument.startswith("-") for argument in arguments)
    return Path(program).name.lstrip("-") in _SHELLS and is_interactive


def is_first_rank() -> bool:
    """Return whether this process is rank 0, or no rank at all."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID")) in (None, "", "0")
