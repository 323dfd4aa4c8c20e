name: axlearn
rerun: failed
vars: {IMAGE: "ghcr.io/nvidia/jax:axlearn"}
jobs:
  fuji-1B:
    target: dgx
    image: ${{ vars.IMAGE }}
    entrypoint: true
    gpus-per-node: 8
    timeout-minutes: 30
    silence-minutes: 10
    slurm: {exclusive: true}
    mounts: output:/output # a folder of the workspace, so the checkpoint stays on the cluster
    run: bash examples/axlearn/test-fuji-1B.sh
