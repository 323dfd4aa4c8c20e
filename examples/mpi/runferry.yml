name: mpi
rerun: failed
defaults: {timeout-minutes: 15, silence-minutes: 5, working-directory: examples/mpi}
jobs:
  build: # on one node, so that the others are not held while it compiles
    env: {CCACHE_DIR: "${{ job.cache }}/ccache"}
    run: |
      make CC="ccache mpicc"
      ccache --show-stats
    artifacts: examples/mpi/pi
  test:
    needs: build
    download: build
    nodes: 2
    tasks-per-node: 2
    launch: once # mpirun starts the ranks
    run: mpirun ./pi $((RUNFERRY_NODES * 2))
