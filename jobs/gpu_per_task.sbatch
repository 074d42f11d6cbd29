#!/usr/bin/env bash
# SLURM gives each rank a GPU of its own, which the rank sees as device 0. No mapping is needed.
#
#     sbatch jobs/gpu_per_task.sbatch EXPERIMENT.yaml [options of fedmpi run]
#
#SBATCH --job-name=fedmpi
#SBATCH --ntasks=8
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
set -euo pipefail
export HF_HUB_OFFLINE=1 # `fedmpi check` has fetched the model.

srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${FEDMPI:-target/release/fedmpi}" run "$@" --device cuda
