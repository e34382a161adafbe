"""What torchrun, Slurm or pipetrain's own launcher has told this process."""

import os


def launched_ranks() -> int:
    """How many processes torchrun or srun started for this command; 0 without either."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    # A batch script has SLURM_NTASKS too, but only srun starts a step with several tasks.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 else 0


def is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID")) in (None, "", "0")
