#!/bin/bash
# Stands in for the image's training test: a few steps, then a checkpoint in /output.
set -euo pipefail

echo "Training on ${SLURM_GPUS_ON_NODE:-no} GPUs of $RUNFERRY_NODES node"
for step in 1 2 3; do
    echo "step $step: loss $((12 / step)).0"
    sleep 0.1
done
echo "step 3" >/output/checkpoint.txt
