#!/usr/bin/env bash
# Two nodes of four GPUs, under srun, with a mapping. Every rank sees all the GPUs of its node.
#
#     sbatch jobs/gpu_nodes.sbatch EXPERIMENT.yaml [options of fedmpi run]
#
#SBATCH --job-name=fedmpi
#SBATCH --nodes=2
#SBATCH --ntasks=9
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
set -euo pipefail
export HF_HUB_OFFLINE=1 # `fedmpi check` has fetched the model.

# A block distribution puts five ranks on the first node and four on the second, as the mapping has them.
srun --mpi=pmix --kill-on-bad-exit --distribution=block --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${FEDMPI:-target/release/fedmpi}" run "$@" --gpu-mapping-file gpu_mapping/several_nodes.yaml
