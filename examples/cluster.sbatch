#!/bin/bash
# Two machines with four GPUs each, and a rank for each GPU. For CPUs, leave out
# --gpus-per-node, and run: BACKEND=tcp sbatch examples/cluster.sbatch FOLDER
# Keep --gpus-per-node. With --gpus-per-task or --gpu-bind, SLURM may forbid a rank to open its
# neighbours' GPUs, and NCCL then fails with "invalid device ordinal".
#SBATCH --job-name=gbdist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

# Ranks admit only those who know this secret. srun hands it to every task.
GBDIST_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export GBDIST_TOKEN

# If the machines have several networks, name one that joins them all:
# export NCCL_SOCKET_IFNAME=eth0

# A job that is requeued keeps its id, and so goes on from its last checkpoint.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  python examples/cluster.py --backend "${BACKEND:-nccl}" \
  --checkpoint-dir "checkpoints/$SLURM_JOB_ID" --out model.gbdist "$@"
