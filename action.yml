name: runferry
description: Run jobs on a Slurm or Kubernetes cluster through a runferry daemon.
branding: {icon: anchor, color: blue}

inputs:
  file:
    description: The run file. Leave it out to describe a single job with `run`, `script` or `manifest`.
  vars:
    description: Vars of the run file, one NAME=value a line.
  secrets:
    description: Secrets for the jobs, one a line. NAME=value, or NAME for a variable of the step's `env`.
  public-key:
    description: The daemon's public key, to which secrets, vars and the run file are sealed.
  only:
    description: Run only these jobs, one a line.
  name-suffix:
    description: Added to the request's name, so that one workflow run can send a run file more than once.
  queue:
    description: The queue that the daemon serves.
    default: runferry
  detach:
    description: End the step once the daemon has accepted the request. The summary check carries the verdict.
    default: "false"
  wait:
    description: Post nothing, and follow the request with this id, or with this deployment's description.
  reply-secret:
    description: A secret of 32 or more random characters. A `wait` that has it too can fetch whole logs and artifacts.
  accept-timeout:
    description: Seconds after which a request that no daemon has taken is withdrawn. 300 if left out.
  app-id:
    description: The id of the daemon's GitHub App. No other App's verdict then counts.
  token:
    description: The token that posts the request.
    default: ${{ github.token }}
  out:
    description: The folder for results, logs and artifacts. A temporary one if left out.
  upload-artifact:
    description: Upload that folder as an artifact.
    default: "true"
  artifact-name:
    description: The artifact's name. A unique one if left out.

  # A single job. Each input is the run file's key of that name.
  name: {description: Names the summary check. The workflow job's id and matrix values if left out.}
  target: {description: Where the job runs.}
  run: {description: "Shell commands, run once per task."}
  script: {description: An sbatch script in the repository.}
  args: {description: "The script's arguments, one a line."}
  manifest: {description: A file of Kubernetes objects in the repository.}
  replace: {description: "Words to replace in the manifest, one WORD=value a line."}
  image: {description: The container image.}
  credentials: {description: "A registry login: the lines username=NAME and password-secret=SECRET."}
  entrypoint: {description: Go through the image's entrypoint.}
  working-directory: {description: Where the job starts.}
  mounts: {description: "Folders for the container, one /SOURCE:/DESTINATION[:ro] a line."}
  nodes: {description: How many nodes.}
  gpus-per-node: {description: GPUs on each node.}
  tasks-per-node: {description: Tasks on each node.}
  cpus-per-node: {description: CPUs on each node.}
  memory: {description: "Memory on each node, such as 64G."}
  shm-size: {description: The size of /dev/shm on Kubernetes.}
  slurm: {description: "Long sbatch options, one option=value a line."}
  env: {description: "Environment variables, one NAME=value a line."}
  checkout: {description: "`false` for a job that needs no copy of the repository."}
  timeout-minutes: {description: The longest run time.}
  silence-minutes: {description: The longest time without output.}
  queue-timeout-minutes: {description: The longest wait to start.}
  retries: {description: Further attempts after a fault of the cluster.}
  logs: {description: "Globs of files to follow live, one a line."}
  tests: {description: "Globs of test reports, one a line."}
  artifacts: {description: "Globs of files to keep, one a line."}

outputs:
  conclusion:
    description: success, failure, cancelled or timed_out. Empty for a detached request.
    value: ${{ steps.request.outputs.conclusion }}
  request:
    description: The request's id.
    value: ${{ steps.request.outputs.request }}
  check-url:
    description: The address of the summary check.
    value: ${{ steps.request.outputs.check-url }}
  result-file:
    description: The path of result.json.
    value: ${{ steps.request.outputs.result-file }}
  out:
    description: The folder with results, logs and artifacts.
    value: ${{ steps.request.outputs.out }}
  outputs:
    description: What the jobs wrote to $GITHUB_OUTPUT, as JSON, by each job's slug and then by name.
    value: ${{ steps.request.outputs.outputs }}
  tests-total:
    description: How many tests the jobs reported.
    value: ${{ steps.request.outputs.tests-total }}
  tests-passed:
    description: How many of them passed.
    value: ${{ steps.request.outputs.tests-passed }}
  tests-failed:
    description: How many failed.
    value: ${{ steps.request.outputs.tests-failed }}
  tests-errors:
    description: How many had errors.
    value: ${{ steps.request.outputs.tests-errors }}
  tests-skipped:
    description: How many were skipped.
    value: ${{ steps.request.outputs.tests-skipped }}

runs:
  using: composite
  steps:
    - name: Install the runferry client
      id: install
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/install.sh"

    - name: Run the request
      id: request
      shell: bash
      env:
        RUNFERRY_PYTHON: ${{ steps.install.outputs.python }}
        RUNFERRY_INPUTS: ${{ toJSON(inputs) }}
        RUNFERRY_MATRIX: ${{ toJSON(matrix) }}
      # The runner signals only the step's own process, so that must be the client.
      run: exec "$RUNFERRY_PYTHON" -I -X utf8 -m runferry.cli.action

    - name: Upload the results
      if: always() && steps.request.outputs.artifact-name != ''
      continue-on-error: true # the verdict stands, even if the artifact quota is used up
      uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
      with:
        name: ${{ steps.request.outputs.artifact-name }}
        # One file with such a character in its name would fail the whole upload.
        path: |
          ${{ steps.request.outputs.out }}
          !${{ steps.request.outputs.out }}/**/*[":<>|*?]*
        include-hidden-files: true
