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
#SBATCH --no-kill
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

# The rank that ends the run writes its status here. srun's own will not do: a task that was killed
# along the way hides it, and a node that is lost holds it up.
export FLOCKSTEP_STATUS_FILE=$PWD/.flockstep-$SLURM_JOB_ID.status
: >"$FLOCKSTEP_STATUS_FILE" && rm -rf "$FLOCKSTEP_STATUS_FILE.idle" && mkdir "$FLOCKSTEP_STATUS_FILE.idle" || exit

# If the node that runs this script is lost, the others train on, but Slurm neither ends the job nor
# queues it again. So each of them waits for the run's end, and does that if the script has not.
# A run may also die with no status. It is dead once all nodes that are left have lost their tasks.
stand_in() {
    trap '' USR1
    local idle=$FLOCKSTEP_STATUS_FILE.idle nodes
    while sleep 5 && [[ -z $(<"$FLOCKSTEP_STATUS_FILE") ]]; do
        if scontrol listpids "$SLURM_JOB_ID" |
            awk -v own="$SLURM_STEP_ID" '$3 ~ /^[0-9]+$/ && $3 != own' | grep -q .; then
            rm -f "$idle/$SLURMD_NODENAME"
            continue
        fi
        touch "$idle/$SLURMD_NODENAME"
        nodes=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %N) || continue
        scontrol show hostnames "$nodes" | grep -qvxFf <(ls "$idle") && continue
        # With all of its nodes, the script learns of the end from srun.
        (($(scontrol show hostnames "$nodes" | wc -l) < $1)) && break
    done
    sleep 15
    scontrol requeue "$SLURM_JOB_ID"
}

# This shell has to outlast the save that a signal starts.
trap : TERM USR1

# The run goes on when a task or a node fails, so Slurm must not end it.
outlast=(--no-kill --kill-on-bad-exit=0 --wait=0)
srun --job-name=train "${outlast[@]}" "$program" launch "$@" &
training=$!
srun --job-name=stand-in "${outlast[@]}" --overlap --gres=none --ntasks="$SLURM_JOB_NUM_NODES" \
    --ntasks-per-node=1 bash -c "$(declare -f stand_in)"'; stand_in "$1"' bash "$SLURM_JOB_NUM_NODES" \
    &>/dev/null &

# Once the run has ended, its tasks have three seconds to print their last lines.
grace=3
while ((grace > 0)) && kill -0 "$training" 2>/dev/null; do
    [[ $(<"$FLOCKSTEP_STATUS_FILE") ]] && grace=$((grace - 1))
    sleep 1
done
status=$(<"$FLOCKSTEP_STATUS_FILE")
rm -rf "$FLOCKSTEP_STATUS_FILE" "$FLOCKSTEP_STATUS_FILE.idle"

if [[ -z $status ]]; then
    wait "$training"
    status=$?
    # Unless its settings were refused, the run has lost its scheduler, and resumes from a checkpoint.
    if [[ $status != [02] && ${1:-} != doctor ]] && ((${SLURM_RESTART_COUNT:-0} < 20)); then
        status=75
    fi
fi

# 75 means ready to resume. A job that was cancelled or preempted is no longer RUNNING.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
