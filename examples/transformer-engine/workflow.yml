on:
  workflow_call:
    inputs:
      IMAGE: {type: string, required: true}
      BUCKET: {type: string, required: true}
      JOB_NAME: {type: string, required: true, description: Starts the names of the Kubernetes Jobs}
      NAME: {type: string, description: Tells the calls of one workflow run apart}
permissions: {contents: read, deployments: write, id-token: write, checks: read, packages: read}
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with:
          file: examples/transformer-engine/runferry.yml
          name-suffix: ${{ inputs.NAME }}
          vars: "IMAGE=${{ inputs.IMAGE }}\nBUCKET=${{ inputs.BUCKET }}\nJOB_NAME=${{ inputs.JOB_NAME }}"
          secrets: GHCR_TOKEN=${{ secrets.GITHUB_TOKEN }}
          public-key: ${{ vars.RUNFERRY_PUBLIC_KEY }}
          out: out
          upload-artifact: false
      - {if: "!cancelled()", run: mv out/badge.json out/badge-transformer-engine-test.json}
      - {if: "!cancelled()", uses: actions/upload-artifact@v6,
         with: {name: "artifact-multigpu-test-${{ inputs.JOB_NAME }}", path: out}}
