name: Nightly JAX CI on NVIDIA GPUs
on:
  schedule: [{cron: "0 12 * * *"}]
  workflow_dispatch:
  pull_request: {branches: [main], paths: ["examples/multinode/**"]}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  multinode:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with: {file: examples/multinode/runferry.yml, artifact-name: output-from-nodes}
