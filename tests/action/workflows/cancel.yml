on: push
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - uses: OWNER/runferry@main
        with:
          run: echo "started as job $SLURM_JOB_ID"; sleep 600
          artifact-name: cancelled
