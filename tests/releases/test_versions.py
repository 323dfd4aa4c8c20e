"""This version's commands beside the daemon of a release."""

import pytest

from runferry.store.control import VERSION, Control

pytestmark = pytest.mark.slow


async def test_each_command_names_the_other_version_and_reload_does_not_wait(stack, release, operate):
    stack.client_program = release
    client = stack.submit("jobs: {a: {run: sleep 600, checkout: false}}")
    await (await stack.start(release)).event("job.started")
    both, config = f"is runferry 0.1.0, and this command is {VERSION}", stack.config_file.read_text()

    for command in ("reload", "rotate_key"):
        refused = await operate(command)
        assert refused.code == 3 and both in refused.output
    assert not Control(stack.state_dir).orders() and stack.config_file.read_text() == config
    for command in (["status"], ["list"], ["logs", "a"], ["drain"], ["cancel", "a", "--wait"]):
        ended = await operate(*command)
        assert ended.code == 0 and both in ended.output and both not in ended.stdout, command
    assert both in (await operate("doctor")).output
    assert (await client.ended()).jobs["a"]["conclusion"] == "cancelled"
