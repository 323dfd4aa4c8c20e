on: push
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - id: job
        uses: OWNER/runferry@main
        with:
          detach: true
          env: GO=${{ vars.GO }}
          run: until [ -e "$GO" ]; do sleep 0.2; done; echo "after the workflow"
      - env:
          OUTPUTS: ${{ toJSON(steps.job.outputs) }}
        run: echo "$OUTPUTS" >"$UPLOADS/outputs.json"
