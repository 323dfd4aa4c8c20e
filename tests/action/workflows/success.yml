on: push
permissions: {contents: read, deployments: write, id-token: write, checks: read}
jobs:
  gpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - id: file
        uses: OWNER/runferry@main
        with:
          file: ci/tests.yml
          vars: |
            WORDS=$(touch injected) "a=b" `id`
          secrets: |
            INLINE=${{ secrets.INLINE }}
            FROM_ENV
          public-key: ${{ vars.RUNFERRY_PUBLIC_KEY }}
          artifact-name: tests
        env:
          FROM_ENV: the-second-secret
      - uses: OWNER/runferry@main
        with:
          nodes: 2
          env: GREETING=hello
          run: |
            echo "$GREETING from node $RUNFERRY_NODE_RANK"
      - env:
          OUTPUTS: ${{ toJSON(steps.file.outputs) }}
        run: test ! -e injected && echo "$OUTPUTS" >"$UPLOADS/outputs.json"
