on: push
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - uses: OWNER/runferry@main
        with:
          wait: ${{ vars.REQUEST }}
          artifact-name: waited
