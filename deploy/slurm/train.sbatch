#!/bin/bash
# Trains on several nodes. Its arguments are those of `tierserve-train run`, with --data and --out on shared storage:
#
#   sbatch --nodes 4 deploy/slurm/train.sbatch --preset shell-375m-906m --data tokens --valid held-out --out big
#
# Five minutes before the time limit, the run saves and stops. Submit the same line again to resume it.
#SBATCH --job-name=tierserve-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One torchrun on each node starts a rank for each GPU. It passes the signal on, and waits for the checkpoint.
srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node=gpu \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:29500" \
    --shutdown-timeout=280 \
    -m tierserve_train run --set system.sharding=hybrid "$@"
