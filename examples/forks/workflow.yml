name: GPU tests
on:
  pull_request:
  push: {branches: [main]}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with: {file: examples/forks/runferry.yml}
