"""A config that changes under a running daemon: a typo, `reload` and `rotate-key`."""

import re
import shutil
import stat

import aiohttp
import pytest
import tomli

from runferry.model.config.load import load_config
from runferry.model.config.toml_lines import with_first_item
from runferry.model.protocol.sealing import PrivateKey
from runferry.operator import places
from runferry.store.control import ConfigInUse, Control
from tests.support.operating import run_command
from tests.support.stack import stop
from tests.support.waiting import until


async def metrics(stack):
    port = stack.events("monitoring.started")[-1]["port"]
    async with aiohttp.ClientSession() as session, session.get(f"http://127.0.0.1:{port}/metrics") as reply:
        return await reply.text()


@pytest.mark.slow
async def test_a_typo_is_reported_and_stops_no_command(stack, operate):
    stack.config["monitoring"] = {"port": 0}
    client = stack.submit("jobs: {a: {run: sleep 600, checkout: false}}")
    await (await stack.start()).event("job.started")
    await until(Control(stack.state_dir).read_config)
    good = stack.config_file.read_text()
    stack.config_file.write_text(good.replace("[github]", "[github"))

    rejected = await operate("reload")
    assert (
        rejected.code == 2 and "keeps the old one" in rejected.output and "not valid TOML" in rejected.output
    )
    assert "was rejected, so the old config stays" in (await operate("status")).stdout
    assert "config.toml:" in (await operate("status", "--json")).json["rejected_reload"]["error"]
    assert "runferry_config_rejected 1.0" in await metrics(stack)
    for command in (["logs", "a"], ["drain"], ["cancel", "a", "--wait"], ["drain", "--undo"]):
        ended = await operate(*command)
        assert ended.code == 0 and "Using the config that the daemon last took" in ended.output
    assert (await client.ended()).jobs["a"]["conclusion"] == "cancelled"

    stack.config_file.write_text(good)
    assert (await operate("reload")).output == "The new config is in use.\n"
    assert (await operate("status", "--json")).json["rejected_reload"] is None
    assert "runferry_config_rejected 0.0" in await metrics(stack)
    assert (len(stack.events("config.rejected")), len(stack.events("config.reloaded"))) == (1, 1)

    await stop(stack.daemon)
    assert (await operate("reload")).code == 3 and not Control(stack.state_dir).orders()


@pytest.mark.parametrize(
    "line",
    [
        'state_dir = "state"\ncolour = 1',
        "state_dir = state  # no quotes",
        "state-dir = 'state'",
        '\ufeffstate_dir="state\r\n',
        "",
    ],
)
async def test_the_daemons_copy_is_found_whatever_the_typo(stack, home, line):
    stack.write_config()
    config = load_config(stack.config_file)
    Control(stack.state_dir if line else places.user_state()).write_config(
        ConfigInUse(file=stack.config_file, config=config)
    )
    stack.config_file.write_text(line, "utf-8")

    assert places.load_config_in_use(stack.config_file) == config
    other = shutil.copy(stack.config_file, stack.folder / "other.toml")
    assert run_command("status", "--config", other).code == 2


@pytest.mark.slow
async def test_after_a_rotation_both_keys_open_secrets(stack, operate):
    await stack.start()

    rotated = await operate("rotate_key")

    new = re.search(r"public-key: (\S+)", rotated.output)[1]
    assert new != stack.sealing_key.public and len(stack.events("config.reloaded")) == 1
    run_file = "{name: NAME, jobs: {a: {run: 'test $WORD = sealed', secrets: WORD, checkout: false}}}"
    clients = [
        stack.submit(
            run_file.replace("NAME", name), "--secret=WORD", name=f"{name}.yml",
            env={"WORD": "sealed", "RUNFERRY_PUBLIC_KEY": key},
        )
        for name, key in (("old", stack.sealing_key.public), ("new", new))
    ]  # fmt: skip
    assert [(await client.ended()).code for client in clients] == [0, 0]


def test_a_rotation_changes_one_line_and_no_mode(home):
    run_command("init", "--repo", "acme/jax", "--local", "--app-id", 7)
    path = places.user_config()
    path.chmod(0o640)
    before = path.read_text()

    output = run_command("rotate_key").output

    new, old = load_config(path).sealing_key_files
    assert old.name == "sealing.key" and PrivateKey.load(new).public in output
    assert path.read_text().replace(f'"{new.name}", ', "") == before
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, new)] == [0o640, 0o600]


@pytest.mark.parametrize(
    ("text", "old"),
    [
        ("# keys = []\n[a]\nkeys = 1", []),
        ("keys = []", []),
        ("keys = 'a[1]' # one", ["a[1]"]),
        ('x = "keys = ["\n"keys" = [ # two\n  "a",\n  "b",\n]', ["a", "b"]),
    ],
)
def test_an_item_goes_first_however_the_list_is_written(text, old):
    assert tomli.loads(with_first_item(text, "keys", "new")) == tomli.loads(text) | {"keys": ["new", *old]}
