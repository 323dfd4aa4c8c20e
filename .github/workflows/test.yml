# The lint and the tests that need no lab. The lab needs Debian 12 with cgroup v1, so .ci/run covers it elsewhere.
name: test
on:
  pull_request:
  push: {branches: [main]}
permissions: {contents: read}
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix: {python: ["3.11", "3.13"]}
    steps:
      - uses: actions/checkout@v6
        with: {fetch-depth: 0} # the tests of upgrades take earlier releases from the history
      - uses: actions/setup-python@v6
        with: {python-version: "${{ matrix.python }}"}
      - run: make lint test
      - run: .venv/bin/python -m tests.support.simulation.storm 1 100
