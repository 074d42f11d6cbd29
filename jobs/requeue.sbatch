#!/usr/bin/env bash
# A run of any length: it saves at SLURM's warning, requeues itself, and carries on until it is finished.
#
#     sbatch jobs/requeue.sbatch EXPERIMENT.yaml [options of fedmpi run]
#
#SBATCH --job-name=fedmpi
#SBATCH --ntasks=5
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
export HF_HUB_OFFLINE=1 # `fedmpi check` has fetched the model.

# With `B:`, the warning reaches this shell alone, which hears it only while the launcher is in the background.
# `mpirun -n "$SLURM_NTASKS"` can take srun's place.
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${FEDMPI:-target/release/fedmpi}" run "$@" &
launcher=$!
trap 'warned=true; kill -USR1 "$launcher"' USR1

# A signal ends `wait` early, and the launcher's own status is still to come.
warned=true
while $warned; do
    warned=false
    wait "$launcher"
    status=$?
done

if ((status == 75)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
