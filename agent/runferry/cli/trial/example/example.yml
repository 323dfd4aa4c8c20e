# What `runferry try` runs when it is given no file. It needs only a shell.
name: example
vars: {TARGET: local, STEPS: "4"}
defaults: {target: "${{ vars.TARGET }}"}

# On Slurm, the jobs that name this wait in the queue once, and run as its steps.
allocations:
  shared: {cpus-per-node: 2, timeout-minutes: 10}

jobs:
  prepare:
    allocation: shared
    run: echo "Job $RUNFERRY_JOB_ID has a copy of the repository:" *

  train:
    needs: prepare
    allocation: shared
    matrix: {precision: [bf16, fp8]}
    timeout-minutes: 5
    run: sh train.sh
    artifacts: out/loss.csv

  two-nodes:
    needs: prepare
    nodes: 2
    timeout-minutes: 5
    run: echo "Node $RUNFERRY_NODE_RANK of $RUNFERRY_NODES, whose head is $RUNFERRY_HEAD"

  # This job fails on purpose, to show how a cause is reported.
  diverges:
    needs: prepare
    nodes: 2
    timeout-minutes: 5
    continue-on-error: true
    run: |
      [ "$RUNFERRY_RANK" = 1 ] || exec sleep 60
      echo "step 3: loss is NaN (on purpose)"
      exit 1

  test:
    needs: [train, two-nodes]
    timeout-minutes: 5
    run: sh test.sh
    tests: out/report.xml
