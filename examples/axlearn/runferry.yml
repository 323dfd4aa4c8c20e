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
    slurm: {exclusive: true}
    run: bash examples/axlearn/test-fuji-1B.sh output
    artifacts: output/**
