"""What action.yml runs: `submit` or `wait`, with the inputs as JSON in RUNFERRY_INPUTS."""

import json
import secrets
from dataclasses import replace
from pathlib import Path

from runferry.client.action_inputs import Inputs, workflow_job_name
from runferry.client.caller import Environment, find_root
from runferry.client.launch import choose_view, launch, open_session
from runferry.client.output import step
from runferry.client.output.out import OutFolder
from runferry.client.request.compose import ACCEPT_SECONDS, QUEUE, Order, path_in
from runferry.client.session import Surroundings
from runferry.errors import InputError

SINGLE_JOB = "inputs"  # what messages call the run file that the inputs describe
NOT_UPLOADED = '*[":<>|*?]*'  # as in action.yml: upload-artifact would fail on such a name


def main() -> None:
    launch(_flow, None, choose_view())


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

    given = {"GH_TOKEN": inputs.text("token"), "RUNFERRY_APP_ID": inputs.text("app-id")}
    env = {**around.env, **{name: value for name, value in given.items() if value}}
    async with open_session(replace(around, env=env, out=out)) as session:
        if request := inputs.text("wait"):
            code = await session.wait(request, inputs.text("queue") or QUEUE)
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
