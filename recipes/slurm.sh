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
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the limit every task gets SIGUSR1, and the run saves and exits with 128 + 10.
# Once one task has ended, --wait gives the others a minute. From Slurm 22.05 on, srun may not
# inherit --cpus-per-task.
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" pipetrain train "$@"
status=$?

# Slurm requeues a job that is preempted or loses a node, but only if it is still running by then.
was_preempted() { scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; }
lost_a_node() { ! timeout --kill-after=5 60 srun --overlap true; }

if [ "$status" -eq 0 ]; then
  exit 0
elif was_preempted; then
  scontrol requeue "$SLURM_JOB_ID"
elif [ "$SECONDS" -lt 60 ]; then  # What ends this soon would do so again, for ever.
  if [ "$status" -eq 138 ]; then
    echo "error: the job was told to stop in its first minute. Give sbatch a longer --time." >&2
  fi
elif [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
elif lost_a_node; then
  # Give Slurm time to notice. In 22.05, a job that requeues itself first comes back with no GPUs.
  sleep 600
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
