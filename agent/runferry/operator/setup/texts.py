"""The files that `init` writes, and the workflow that it prints."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomli_w

from runferry.operator.setup.choices import Choices

APP_KEY = "app.pem"
SEALING_KEY = "sealing.key"
SSH_KEY = "ssh.key"
KNOWN_HOSTS = "known_hosts"
ENVIRONMENT = "environment"
UNITS = Path(__file__).with_name("units")
PASSED_ON = re.compile(
    r"PATH|LD_LIBRARY_PATH|SLURM_CONF(_SERVER)?|SSL_CERT_(FILE|DIR)|(HTTPS?|NO)_PROXY"
    r"|AWS_(PROFILE|(DEFAULT_)?REGION|CONFIG_FILE|SHARED_CREDENTIALS_FILE|CA_BUNDLE)",
    re.IGNORECASE,
)

WORKFLOW = """\
on: push
permissions: {{contents: read, deployments: write, id-token: write, checks: read}}
jobs:
  cluster:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: OWNER/runferry@main
        with:
          file: ci/hello.yml
{inputs}"""

RUN_FILE = """\
name: hello
rerun: failed
jobs:
  hello:
    target: {target}
{image}    timeout-minutes: 5
    silence-minutes: 3
    run: echo "Hello from $(hostname)"
"""


def config_text(choices: Choices) -> str:
    return "\n".join([*_head(choices), *_repos(choices), *_targets(choices), *_OPTIONAL]) + "\n"


_UNTRUSTED = (
    ('actors = ["dependabot[bot]"]', "its updates"),
    ('refs = ["pull-request/*"]', "forks' commits that copy-pr-bot has pushed"),
)
_OPTIONAL = (
    "",
    "# Complete logs and artifacts. Credentials come from the usual AWS chain.",
    "#[storage]",
    '#bucket = "ci-results"',
    "",
    "# Prometheus /metrics and /healthz, on loopback.",
    "#[monitoring]",
    "#port = 9464",
)


def _line(key: str, value: object, comment: str = "") -> str:
    text = (
        f"{key} = [{', '.join(map(_toml, value))}]" if isinstance(value, list) else f"{key} = {_toml(value)}"
    )
    return f"{text:<38}  # {comment}" if comment else text


def _toml(value: object) -> str:
    return tomli_w.dumps({"v": str(value) if isinstance(value, Path) else value})[len("v = ") : -1]


def _head(choices: Choices) -> Iterator[str]:
    yield "# runferry's config. docs/config.md lists every key. Remove the # before a key to use it."
    yield "# After a change: `runferry doctor`, then `runferry reload`."
    yield ""
    yield _line("state_dir", choices.state_dir, "the record and spooled logs")
    yield _line("sealing_key_files", [SEALING_KEY], "opens the secrets that workflows send")
    off = "" if choices.jobs_share_my_account else "#"
    yield _line(f"{off}jobs_share_my_account", True, "lets jobs run as a user who can read the App's key")
    yield "\n[github]"
    yield _line("app_id", choices.app_id or 0, 'the "App ID" on the App\'s settings page')
    yield _line("private_key_file", APP_KEY, "a relative path lies beside this file")
    yield _line("api_url", choices.api_url)


def _repos(choices: Choices) -> Iterator[str]:
    kinds = {"slurm": choices.workspace, "kubernetes": choices.kubeconfig, "local": choices.local}
    yield "\n# Whoever can push a branch to a listed repository can run code on its targets."
    for name in dict.fromkeys(choices.repos):
        yield f"[repos.{_toml(name)}]"
        yield _line("targets", [kind for kind, wanted in kinds.items() if wanted])
        yield _line("issues" if choices.issues else "#issues", True, "may open an issue when a run fails")
        yield _line("#max_gpus", 16, "of one job; also max_nodes, max_minutes")
        yield _line("#max_jobs", 20, "at once")
        yield _line("#refs", ["main", "refs/pull/*", "gh-readonly-queue/*"])
        yield "# The keys above must stay above the rules. The first rule that matches overrides them."
        for when, whose in _UNTRUSTED:
            yield f"[[repos.{_toml(name)}.rules]]\n{f'when = {{ {when} }}':<38}  # {whose}"
            yield _line("trusted", False, "refused until its `targets` have a job user of their own")
        yield ""


def _targets(choices: Choices) -> Iterator[str]:
    yield "# Where jobs run."
    if choices.workspace:
        yield '[targets.slurm]\nkind = "slurm"'
        yield _line("workspace", choices.workspace, "shared with the compute nodes")
        off = "" if choices.ssh else "#"
        yield _line(
            f"{off}ssh", choices.ssh or "ci@login.example.org", "without it, sbatch runs on this host"
        )
        for key, name, given in (
            ("ssh_key_file", SSH_KEY, choices.ssh_key),
            ("known_hosts_file", KNOWN_HOSTS, choices.known_hosts),
        ):
            yield _line(key if given else f"#{key}", name, "default: this user's own")
        yield '#defaults = { partition = "batch", account = "ci" }'
        yield _line("#setup", ["module load cuda"], "shell lines that run before each job")
        yield _line("#container_runtime", "apptainer", "default: pyxis")
    if choices.kubeconfig:
        yield '\n[targets.kubernetes]\nkind = "kubernetes"'
        yield _line("kubeconfig", choices.kubeconfig)
        if choices.context:
            yield _line("context", choices.context)
        yield _line("namespace", choices.namespace)
        yield _line("#queue", "ci", "a Kueue LocalQueue")
    if choices.local:
        yield "\n[targets.local]"
        yield _line("kind", "local", "processes on this host, as the daemon's user")


def environment_text() -> str:
    """A unit starts with none of the login environment, where modules put Python and Slurm, and the site its proxy."""
    lines = [
        f"{name}={shlex.quote(value)}"
        for name, value in sorted(os.environ.items())
        if PASSED_ON.fullmatch(name)
    ]
    return "\n".join(["# The daemon's environment. A change needs a restart.", *lines]) + "\n"


def serve_command(config_file: Path) -> list[str]:
    """With -P, Python imports nothing from the folder that it starts in, which for a user unit is the home."""
    return [sys.executable, "-P", "-m", "runferry", "serve", "--config", str(config_file)]


def unit_text(config_file: Path, system_user: str | None, writable: Sequence[str]) -> str:
    folder = config_file.parent
    command = serve_command(config_file)
    settings = {
        "ExecStart": [" ".join(_word(word).replace("$", "$$") for word in command)],
        "EnvironmentFile": [f"-{_plain(folder / ENVIRONMENT)}"],
    }
    if system_user:
        settings |= {
            "User": [system_user],
            "LoadCredential": [f"{name}:{_plain(folder / name)}" for name in (APP_KEY, SEALING_KEY)],
            "ReadWritePaths": [" ".join(_word(f"-{path}") for path in writable)],
        }
    template = (UNITS / ("system.service" if system_user else "user.service")).read_text()
    return "".join(f"{line}\n" for line in _filled(template, settings))


def _filled(template: str, settings: Mapping[str, list[str]]) -> Iterator[str]:
    left = dict(settings)
    for line in template.splitlines():
        key = line.partition("=")[0]
        if key in settings:
            yield from (f"{key}={value}" for value in left.pop(key, ()))
        else:
            yield line


def _plain(path: Path | str) -> str:
    return str(path).replace("%", "%%")


def _word(text: str) -> str:
    escaped = _plain(text).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if re.search(r"[\s\"'\\]", text) else escaped
