name: maxtext
rerun: failed
vars: {IMAGE: "ghcr.io/acme/maxtext:latest", BUCKET: acme-ci-output}
jobs:
  maxtext:
    manifest: examples/maxtext/job.yml
    credentials: {registry: ghcr.io, username: "${{ github.repository_owner }}", password-secret: GHCR_TOKEN}
    queue-timeout-minutes: 60
    timeout-minutes: 30
    set: # the pull secret needs no edit: the one made from `credentials` takes its place
      Service.metadata.name: ${{ job.id }}-svc
      Service.spec.selector.job-name: ${{ job.id }}
      Job.metadata.name: ${{ job.id }}
      Job.spec.template.spec.subdomain: ${{ job.id }}-svc
      Job.spec.template.spec.containers[0].image: ${{ vars.IMAGE }}
      Job.spec.template.spec.containers[0].command[3]: ${{ job.id }}-svc
      Job.spec.template.spec.containers[0].command[4]: ${{ job.id }}
      Job.spec.template.spec.containers[1].command[3]: ${{ job.id }}
