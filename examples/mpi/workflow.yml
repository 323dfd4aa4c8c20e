name: MPI on two nodes
on: [push, pull_request]
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  mpi:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with: {file: examples/mpi/runferry.yml}
