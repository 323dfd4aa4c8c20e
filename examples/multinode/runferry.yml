name: multinode
rerun: failed
jobs:
  jaxlib-nightly: &job
    target: dgx
    script: examples/multinode/pytest.sub
    args: [nightly]
    nodes: 2
    silence-minutes: 10
    logs: outputs/*.txt
    tests: {files: outputs/*.xml, min-files: 16}
    artifacts: outputs/*.txt
  jaxlib-release:
    <<: *job
    needs: jaxlib-nightly
    args: [release]
on-failure:
  issue: {title: Nightly GPU Multiprocess CI failed, label: Nightly-CI, when: {event: schedule}}
