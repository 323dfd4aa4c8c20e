name: gpu
rerun: failed
concurrency: gpu-${{ github.ref }}
jobs:
  test:
    # No `target`: the operator's policy gives trusted and untrusted requests one each.
    script: examples/forks/test.sub
    timeout-minutes: 30
    silence-minutes: 10
