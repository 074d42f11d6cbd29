#!/usr/bin/env bash
# A sweep as a job array, whose tasks divide its runs among them. Submit it again to carry on what is unfinished.
#
#     fedmpi sweep SWEEP.yaml --check
#     sbatch --array=1-24 jobs/sweep_array.sbatch SWEEP.yaml [options of fedmpi sweep]
#
#SBATCH --job-name=fedmpi-sweep
#SBATCH --array=1-8
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@180
set -euo pipefail
export HF_HUB_OFFLINE=1 # `--check` has fetched the models.

share=$(((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN) / SLURM_ARRAY_TASK_STEP + 1))/$SLURM_ARRAY_TASK_COUNT
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${FEDMPI:-target/release/fedmpi}" sweep --share "$share" "$@"
