name: gate
rerun: failed
concurrency: gate-${{ github.ref }}
defaults: {timeout-minutes: 30, silence-minutes: 10}
jobs:
  build:
    run: sh examples/gate/build.sh build
    artifacts: build
  test:
    needs: build
    download: build
    matrix: {shard: [1, 2, 3, 4]}
    fail-fast: false # the other shards finish, so a re-run can keep their passes
    gpus-per-node: 1
    run: sh examples/gate/test.sh build "$MATRIX_SHARD" report.xml
    tests: report.xml
