name: AXLearn on Slurm
on:
  workflow_call:
    inputs:
      IMAGE: {type: string, description: AXLearn image, default: "ghcr.io/nvidia/jax:axlearn"}
      NAME: {type: string, description: Tells the calls of one workflow run apart}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  axlearn:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with:
          file: examples/axlearn/runferry.yml
          name-suffix: ${{ inputs.NAME }}
          vars: IMAGE=${{ inputs.IMAGE }}
          out: output # output/fuji-1B/status.json has Slurm's state and the exit code
