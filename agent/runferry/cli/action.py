"""What action.yml runs: `submit` or `wait`, with the inputs as JSON in RUNFERRY_INPUTS."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runferry.client.caller import Environment, find_root
from runferry.client.launch import launch, open_session
from runferry.client.output import step
from runferry.client.output.out import OutFolder
from runferry.client.request.compose import ACCEPT_SECONDS, QUEUE, Order, path_in
from runferry.client.session import Surroundings
from runferry.errors import InputError
from runferry.model.runfile.naming import shortened

SCALARS = (
    *("target", "script", "manifest", "image", "entrypoint", "working-directory", "checkout"),
    *("nodes", "gpus-per-node", "tasks-per-node", "cpus-per-node", "memory", "shm-size"),
    *("timeout-minutes", "silence-minutes", "queue-timeout-minutes", "retries"),
)
LISTS = ("args", "mounts", "logs", "tests", "artifacts")
TABLES = ("env", "slurm", "replace", "credentials")
JOB_INPUTS = ("name", "run", *SCALARS, *LISTS, *TABLES)
SUBMIT_INPUTS = ("file", "vars", "secrets", "only", "name-suffix", *JOB_INPUTS)
SINGLE_JOB = "inputs"  # what messages call the run file that the inputs describe
NOT_UPLOADED = '*[":<>|*?]*'  # as in action.yml: upload-artifact would fail on such a name


class Inputs:
    """The action's inputs by name, with a reader for each form that they take."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = {name.lower(): str(value) for name, value in values.items() if value is not None}

    def text(self, name: str) -> str:
        return self._values.get(name, "").strip()

    def given(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.text(name)]

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self.text(name).split("\n") if line.strip()]

    def flag(self, name: str) -> bool:
        value = self.text(name).lower()
        if value not in ("true", "false", ""):
            raise InputError(f"the input {name} should be true or false, not {value!r}")
        return value == "true"

    def table(self, name: str) -> dict[str, str]:
        table = {}
        for number, line in enumerate(self.lines(name), start=1):
            key, equals, value = line.partition("=")
            if not equals:
                raise InputError(f"line {number} of the input {name} should read NAME=value")
            table[key.strip()] = value.strip()
        return table

    def secrets(self, env: Mapping[str, str]) -> dict[str, str]:
        """Errors quote nothing: a line may be a part of a secret."""
        secrets = {}
        for number, line in enumerate(self.lines("secrets"), start=1):
            name, equals, value = line.partition("=")
            secrets[name] = value if equals else env.get(name, "")
            if not (name.isascii() and name.isidentifier() and secrets[name].strip("=")):  # or base64's end
                raise InputError(
                    f"line {number} of the input secrets gives no value. Write NAME=value, or for a value "
                    "of several lines write NAME and set that variable in the step's `env`"
                )
        return secrets

    def single_job(self, default_name: str, secrets: Sequence[str]) -> str:
        """The run file, one key a line. JSON is YAML, and keeps every value the text that it is."""
        job: dict[str, object] = {name: self.text(name) for name in self.given(("run", *SCALARS))}
        job |= {name: self.lines(name) for name in self.given(LISTS)}
        job |= {name: self.table(name) for name in self.given(TABLES)}
        password = self.table("credentials").get("password-secret")
        if for_the_job := [name for name in secrets if name != password]:
            job["secrets"] = for_the_job
        keys = [f"    {name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in job.items()]
        name = json.dumps(self.text("name") or default_name, ensure_ascii=False)
        return f"name: {name}\njobs:\n  job:\n{''.join(keys)}"

    def check_choice(self) -> None:
        """Of a run file, a single job and an earlier request, exactly one."""
        for choice, excluded in (("wait", SUBMIT_INPUTS), ("file", JOB_INPUTS)):
            if self.text(choice) and (clashes := self.given(excluded)):
                raise InputError(f"the input {clashes[0]} cannot be used with the input {choice}")
        if not self.given(("file", "wait", "run", "script", "manifest")):
            raise InputError("give the input file, or for a single job one of run, script and manifest")


def workflow_job_name(job: str, matrix: object) -> str:
    """As GitHub names it, so that the jobs of a workflow's matrix get summary checks of their own."""
    if not isinstance(matrix, dict) or not matrix:
        return job
    values = (value if isinstance(value, str) else json.dumps(value) for value in matrix.values())
    return shortened(f"{job} ({', '.join(values)})")


def main() -> None:
    launch(_flow, None)


async def _flow(around: Surroundings) -> int:
    step.set_outputs(around.env, {"conclusion": "failure"})  # until there is a better word
    inputs = Inputs(json.loads(around.env["RUNFERRY_INPUTS"]))
    inputs.check_choice()
    unique = f"runferry-{secrets.token_hex(4)}"
    out = OutFolder(Path(inputs.text("out") or Path(around.env["RUNNER_TEMP"], unique)))
    upload = inputs.flag("upload-artifact") and not inputs.flag("detach")
    if upload and (out.path / ".git").exists():
        raise InputError("the input out would upload .git, which may hold a token. Name a folder of its own")
    artifact = (inputs.text("artifact-name") or unique) if upload else ""
    step.set_outputs(around.env, {"out": out.path, "artifact-name": artifact})

    given = {
        "GH_TOKEN": inputs.text("token"),
        "RUNFERRY_APP_ID": inputs.text("app-id"),
        "RUNFERRY_REPLY_SECRET": inputs.text("reply-secret"),
    }
    env = {**around.env, **{name: value for name, value in given.items() if value}}
    async with open_session(replace(around, env=env, out=out)) as session:
        if words := inputs.text("wait").split():  # a deployment's description ends with the id
            code = await session.wait(words[-1], inputs.text("queue") or QUEUE)
        else:
            code = await session.submit(_order(inputs, env))
    if upload and (odd := next(out.path.rglob(NOT_UPLOADED), None)):
        around.view.say(f'the artifact cannot hold names with any of ":<>|*?, such as {odd}')
    return code


def _order(inputs: Inputs, env: Environment) -> Order:
    file, text = Path(inputs.text("file") or SINGLE_JOB), None
    root = find_root(file)
    values = inputs.secrets(env)
    if not inputs.text("file"):
        name = workflow_job_name(env.get("GITHUB_JOB", "job"), json.loads(env.get("RUNFERRY_MATRIX") or "{}"))
        text = inputs.single_job(name, list(values))
    try:
        accept_seconds = float(inputs.text("accept-timeout") or ACCEPT_SECONDS)
    except ValueError:
        raise InputError("the input accept-timeout should be a number of seconds") from None
    return Order(
        file=path_in(root, file),
        root=root,
        text=text,
        queue=inputs.text("queue") or QUEUE,
        vars=inputs.table("vars"),
        secrets=values,
        public_key=inputs.text("public-key") or env.get("RUNFERRY_PUBLIC_KEY"),
        only=tuple(inputs.lines("only")),
        name_suffix=inputs.text("name-suffix"),
        detach=inputs.flag("detach"),
        accept_seconds=accept_seconds,
    )


if __name__ == "__main__":
    main()
