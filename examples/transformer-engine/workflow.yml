name: TransformerEngine tests
on:
  workflow_call:
    inputs:
      IMAGE: {type: string, required: true}
      BUCKET: {type: string, required: true}
      NAME: {type: string, description: Tells the calls of one workflow run apart}
permissions: {contents: read, deployments: write, id-token: write, checks: read, packages: read}
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@v1
        with:
          file: examples/transformer-engine/runferry.yml
          name-suffix: ${{ inputs.NAME }}
          vars: |
            IMAGE=${{ inputs.IMAGE }}
            BUCKET=${{ inputs.BUCKET }}
          secrets: GHCR_TOKEN=${{ secrets.GITHUB_TOKEN }}
          public-key: ${{ vars.RUNFERRY_PUBLIC_KEY }}
