name: pax
rerun: failed
vars: {IMAGE: "ghcr.io/acme/pax:latest", PUBLISH: "false"}
jobs:
  train:
    matrix: {nodes: [1, 2]}
    fail-fast: false
    image: ${{ vars.IMAGE }}
    nodes: ${{ matrix.nodes }}
    gpus-per-node: 8
    run: python3 examples/pax/train.py --logdir tb
    metrics:
      files: tb/**/events.out.tfevents.*
      baseline: examples/pax/baselines/${{ matrix.nodes }}-node.json
      gates: [{tag: Steps/sec, baseline-key: step_time_avg, better: higher, tolerance: 5%, skip-steps: 1},
              {tag: loss, baseline-key: loss_values, better: lower, tolerance: 10%}]
badge: {label: Pax, when: {var: PUBLISH}}
on-success:
  publish: {files: tb/**, to: tensorboard, folder: "${{ date }}/PAX"}
  promote: {image: IMAGE, tags: latest-verified, when: {var: PUBLISH}}
on-failure:
  issue: {title: Nightly Pax performance test failed, label: Nightly-CI, when: {event: workflow_run}}
  bisect: {image: IMAGE, good: latest-verified, tags: "nightly-*", sources: [/opt/paxml, /opt/praxis]}
