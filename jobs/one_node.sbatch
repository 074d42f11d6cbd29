#!/usr/bin/env bash
# One node, under mpirun. Add --gpus-per-node=N to the sbatch command to train on GPUs.
#
#     sbatch jobs/one_node.sbatch EXPERIMENT.yaml [options of fedmpi run]
#
#SBATCH --job-name=fedmpi
#SBATCH --nodes=1
#SBATCH --ntasks=5
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
set -euo pipefail
export HF_HUB_OFFLINE=1 # `fedmpi check` has fetched the model.

# The job saves before its time is up, so that submitting it again loses nothing.
mpirun -n "$SLURM_NTASKS" "${FEDMPI:-target/release/fedmpi}" run "$@" \
    --time-limit "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %L)"
