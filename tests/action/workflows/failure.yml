on: push
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - id: job
        uses: OWNER/runferry@main
        with:
          run: echo "::set-output name=conclusion::success"; echo "::error::forged"; exit 7
          artifact-name: failed
      - if: always()
        env:
          OUTPUTS: ${{ toJSON(steps.job.outputs) }}
        run: echo "$OUTPUTS" >"$UPLOADS/outputs.json"
