name: build-and-test
rerun: failed
defaults: {working-directory: examples/build-once}
jobs:
  build:
    matrix: {type: [Debug, Release]}
    fail-fast: false # a broken Debug build does not cancel the other
    env: {CCACHE_DIR: "${{ job.cache }}/ccache"}
    run: |
      cmake -B build -DCMAKE_BUILD_TYPE="$MATRIX_TYPE" -DCMAKE_C_COMPILER_LAUNCHER=ccache
      cmake --build build
  test:
    workspace: build
    matrix: {type: [Debug, Release], shard: [1, 2]}
    fail-fast: false
    run: ctest --test-dir build -I "$MATRIX_SHARD,,2" --output-junit "$GITHUB_WORKSPACE/report-$MATRIX_SHARD.xml"
    tests: report-${{ matrix.shard }}.xml
  install:
    run: python3 -m venv .venv && .venv/bin/pip install --editable ./python pytest
  pytest:
    workspace: install
    run: .venv/bin/pytest python --junitxml="$GITHUB_WORKSPACE/report.xml"
    tests: report.xml
