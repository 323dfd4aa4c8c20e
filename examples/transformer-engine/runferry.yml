name: TransformerEngine EKS Unit # also the label of its badge
rerun: failed
vars: {IMAGE: "ghcr.io/acme/jax:latest", BUCKET: acme-ci-output, JOB_NAME: te}
jobs:
  te:
    matrix: {gpus: [2, 4, 8], test: [multigpu], include: [{gpus: 8, test: unittest}]}
    manifest: examples/transformer-engine/job.yml
    credentials: {registry: ghcr.io, username: "${{ github.repository_owner }}", password-secret: GHCR_TOKEN}
    replace:
      JOB_NAME: ${{ vars.JOB_NAME }}-${{ matrix.gpus }}-${{ matrix.test }}
      IMAGE_URI: ${{ vars.IMAGE }}
      N_GPU: ${{ matrix.gpus }}
      SCRIPT: {file: "examples/transformer-engine/scripts/${{ matrix.test }}.sh"}
    tests: s3://${{ vars.BUCKET }}/te/${{ job.id }}/tests.log
    artifacts: s3://${{ vars.BUCKET }}/te/${{ job.id }}/*.log
