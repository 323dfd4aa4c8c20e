name: MaxText on two nodes
on: workflow_dispatch
permissions: {contents: read, deployments: write, id-token: write, checks: read, packages: read}
jobs:
  maxtext:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with:
          file: examples/maxtext/runferry.yml
          secrets: GHCR_TOKEN=${{ secrets.GITHUB_TOKEN }}
          public-key: ${{ vars.RUNFERRY_PUBLIC_KEY }}
