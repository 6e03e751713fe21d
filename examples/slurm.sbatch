#!/bin/bash
# A sweep on the nodes of one Slurm job. This script has not been run under Slurm.
#
# Usage: sbatch slurm.sbatch xgboost_optuna.py
# Submit it from an environment with tune-headroom that every node can see. With several nodes,
# the sweep's storage_path (by default ~/ray_results) must be on a filesystem that they share.
#
#SBATCH --job-name=sweep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
# The sweep finds this limit by itself, and its summary says what to ask for next time.
#SBATCH --mem=32G
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))  # Above those of Ray's workers.
export RAY_ADDRESS="${nodes[0]}:$port"
# Ray would size both by the whole machine. The store gets a fifth of the job's memory.
sizes=(--num-cpus "$SLURM_CPUS_PER_TASK" --object-store-memory $((SLURM_MEM_PER_NODE * 2 ** 20 / 5)))

ray start --head --port "$port" --include-dashboard false "${sizes[@]}"
for node in "${nodes[@]:1}"; do
    srun --nodes 1 --ntasks 1 --nodelist "$node" --cpus-per-task "$SLURM_CPUS_PER_TASK" \
        ray start --address "$RAY_ADDRESS" --block "${sizes[@]}" &
done

# Nodes take trials as they join. Slurm ends Ray with the job.
python "$@"
