#!/bin/bash
# Trains with one worker for each task, and queues itself again if it is stopped before the end.
#
#   sbatch deploy/train.sbatch flockstep --python train.py:workload --steps 100000 --run-dir runs/a
#
# The first argument is the training program, and the rest go to its `launch`. Options in front of
# the script's name override those below. `sbatch deploy/train.sbatch flockstep doctor` checks the nodes.

#SBATCH --job-name=flockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
program=${1:?name the training program, and then its settings}
shift

export FLOCKSTEP_DEVICE=${FLOCKSTEP_DEVICE:-auto}

# NCCL is the fast way between GPUs, but it has no TLS. Make this true if you trust the network
# between the nodes. While it is false, a job on several nodes sends gradients through host memory.
export FLOCKSTEP_EXCHANGE_WITHOUT_TLS=${FLOCKSTEP_EXCHANGE_WITHOUT_TLS:-false}

# Every node must be able to read this folder.
export FLOCKSTEP_CREDENTIALS=${FLOCKSTEP_CREDENTIALS:-$HOME/.flockstep/credentials}
if [[ ! -e $FLOCKSTEP_CREDENTIALS ]]; then
    # Another job may be making it too.
    fresh=$FLOCKSTEP_CREDENTIALS.$SLURM_JOB_ID
    "$program" credentials "$fresh" >/dev/null || exit
    mv -T "$fresh" "$FLOCKSTEP_CREDENTIALS" 2>/dev/null || rm -r "$fresh"
fi

# This shell has to outlast the save that a signal starts.
trap : TERM USR1

# The run goes on when a task or a node fails, so Slurm must not end it.
srun --no-kill --kill-on-bad-exit=0 --wait=0 "$program" launch "$@"
status=$?

# 75 means saved and ready to resume. srun gives the highest status of its tasks, so one that was
# killed along the way hides it. A job that was cancelled is no longer RUNNING.
if ((status == 75 || (status > 128 && ${SLURM_RESTART_COUNT:-0} < 20))) &&
    [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
