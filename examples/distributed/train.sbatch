#!/bin/bash
#SBATCH --job-name=envtrack-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#
#   sbatch train.sbatch                   joins the nodes through a shared folder
#   JOIN=tracker sbatch train.sbatch      joins them through the MLflow server at MLFLOW_TRACKING_URI
set -euo pipefail

if [[ ${JOIN:-folder} == folder ]]; then
    # Any folder that every node sees. This works with both trackers, also offline.
    export ENVTRACK_DIR=$SLURM_SUBMIT_DIR/journals
else
    # Each node keeps its own journal, finds rank 0's run on the server, and sends its files there.
    export ENVTRACK_DIR=${TMPDIR:-/tmp}/envtrack-$USER
    export MLFLOW_TRACKING_URI=${MLFLOW_TRACKING_URI:?set it to the URL of the MLflow server}
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    train.py "$@"
