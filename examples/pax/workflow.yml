name: Nightly Pax performance test
on:
  workflow_run: {workflows: [Nightly Pax build], types: [completed], branches: [main]}
  workflow_dispatch: {inputs: {IMAGE: {description: Pax container}, PUBLISH: {description: Promote it, type: boolean}}}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  pax:
    if: github.event_name != 'workflow_run' || github.event.workflow_run.conclusion == 'success'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with:
          file: examples/pax/runferry.yml
          vars: |
            IMAGE=${{ inputs.IMAGE || 'ghcr.io/acme/pax:latest' }}
            PUBLISH=${{ github.event_name == 'workflow_run' || inputs.PUBLISH }}
