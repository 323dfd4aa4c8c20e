on: {schedule: [{cron: "0 2 * * *"}], workflow_dispatch: {}}
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  start:
    runs-on: ubuntu-latest
    steps:
      - uses: OWNER/runferry@main
        with:
          detach: true
          public-key: ${{ vars.RUNFERRY_PUBLIC_KEY }}
          reply-secret: ${{ secrets.RUNFERRY_REPLY_SECRET }}
          secrets: HF_TOKEN=${{ secrets.HF_TOKEN }}
          run: bash train.sh
          artifacts: model/**
