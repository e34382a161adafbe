#!/bin/bash
# Trains across nodes for as many time limits as it takes. Start one task for each lane of each
# replica; flags of sbatch override the lines below.
#
#     sbatch recipes/slurm.sh --config iwslt --pipeline-devices 0,1 --data-parallel 2
#
#SBATCH --job-name=pipetrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit every task gets SIGUSR1, and the run saves and exits with 128 + 10.
# Once one task has ended, --wait gives the others a minute. From Slurm 22.05 on, srun may not
# inherit --cpus-per-task.
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" pipetrain train "$@"
status=$?
if [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
