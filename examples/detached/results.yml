# Starts when a detached request has its verdict, and fails if that request did.
on: deployment_status
permissions: {deployments: read, checks: read}
jobs:
  results:
    if: >-
      startsWith(github.event.deployment.description, 'runferry detached request')
      && contains(fromJSON('["success", "failure"]'), github.event.deployment_status.state)
    runs-on: ubuntu-latest
    steps:
      - id: request
        uses: OWNER/runferry@main
        with:
          wait: ${{ github.event.deployment.description }}
          reply-secret: ${{ secrets.RUNFERRY_REPLY_SECRET }}
          artifact-name: results
      - env:
          OUTPUTS: ${{ steps.request.outputs.outputs }}
        run: echo "The jobs' outputs are $OUTPUTS"
