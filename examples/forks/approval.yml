name: GPU tests of an approved fork
on:
  issue_comment: {types: [created]}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    # This only saves a runner. The daemon decides whether the comment is an approval.
    if: github.event.issue.pull_request && startsWith(github.event.comment.body, '/runferry test')
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6 # the default branch; never check out the pull request here
      - uses: OWNER/runferry@main
        with: {file: examples/forks/runferry.yml}
