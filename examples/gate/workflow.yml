on:
  pull_request:
  merge_group:
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with: {file: examples/gate/runferry.yml}
