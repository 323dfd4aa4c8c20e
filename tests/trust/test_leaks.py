"""Jobs print their secrets every way they can, and the secrets are found nowhere."""

import base64
import hashlib
import json
import os
import secrets
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from runferry.model.protocol.payload import read_payload
from tests.support.kubernetes import IMAGE
from tests.support.slurm import slurm, ssh_settings
from tests.support.stack import stop
from tests.support.waiting import until

SCRIPT = r"""
for value in "$SENT" "$GRANTED"; do printf %s "$value" | sha256sum; done
env
(set -x; : "$SENT" "$GRANTED")
printf %s "$SENT" | head -c 9; sleep 1; printf '%s\n' "$SENT" | tail -c +10
echo "$GRANTED" >&2
echo "$SENT" | base64
echo "ci:$SENT" | base64
echo "RuntimeError: $SENT was refused"
echo "$GRANTED" > "saved-$SENT.txt"
failure="<failure message='$SENT'>$GRANTED</failure>"
echo "<testsuite><testcase name='t[$SENT]'>$failure</testcase></testsuite>" > report.xml
echo printed all
"""


class Secrets:
    """Runs a job that fails and one that stays, both with a sent and a granted secret and a login."""

    def __init__(self, stack):
        self.stack = stack
        self.sent, self.password, *lines = (secrets.token_hex(15) for _ in range(4))
        self.granted = "\n".join(lines)
        self.values = [self.sent, self.password, *lines]
        self.traffic = []
        stack.github.observers.append(lambda request, response: self.traffic.append(request.body))

    async def start(self, **keys):
        stack = self.stack
        (stack.folder / "granted").write_text(self.granted + "\n")
        stack.config["secrets"] = {"GRANTED": {"file": "granted"}}
        stack.policy["secrets"] = ["GRANTED"]
        keys |= {"secrets": ["SENT", "GRANTED"]}
        jobs = {
            "fails": {"run": SCRIPT + "exit 1", "tests": "report.xml", "artifacts": "saved-*", **keys},
            "stays": {"run": SCRIPT + "trap exit TERM; sleep 600 & wait", **keys},
        }
        flags = ["--secret", "SENT", *(["--secret", "PULL"] if "credentials" in keys else [])]
        env = {"SENT": self.sent, "PULL": self.password}
        self.client = stack.submit(json.dumps({"name": "ci", "jobs": jobs}), *flags, env=env)
        await stack.start()
        failed = await stack.completed("runferry / ci / fails")
        assert "t[***]" in failed.summary.replace("\\", "")
        shown = (await stack.shown("runferry / ci / stays", "printed all")).text
        for value in (self.sent, self.granted):  # the job did get them
            assert hashlib.sha256(value.encode()).hexdigest() in shown
        self.assert_not_in("a command line", command_lines())
        self.assert_not_in("the state folder", files_in(stack.state_dir))

    async def finish(self):
        stack = self.stack
        self.client.signal(signal.SIGINT)
        await self.client.ended()
        await stack.completed("runferry: ci")
        await until(lambda: stack.github.deployments()[0].state == "failure")
        [deployment] = stack.github.deployments()
        self.assert_not_in("the payload", [repr(read_payload(deployment.payload))])
        self.assert_not_in("GitHub", self.traffic)
        self.assert_not_in("the daemon's log", [stack.daemon.output])
        self.assert_not_in("the state folder", files_in(stack.state_dir))
        self.assert_not_in("the client's output", files_in(self.client.folder))

    def assert_not_in(self, place, texts):
        texts = [text if isinstance(text, bytes) else text.encode() for text in texts]
        assert any(texts), f"{place} is empty"
        for value in self.values:
            encoded = [base64.b64encode(value[skip:].encode())[:20] for skip in range(3)]
            for needle in (value[:9].encode(), value[9:].encode(), *encoded):
                leaks = [text[max(0, text.find(needle) - 200) :][:400] for text in texts if needle in text]
                assert not leaks, f"a secret is in {place}"


def paths_in(folder):
    """Unlike `rglob`, it bears with folders that are removed meanwhile."""
    return [Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]


def files_in(folder):
    found = []
    for path in paths_in(folder):
        with suppress(FileNotFoundError, IsADirectoryError):
            found += [str(path), path.read_bytes()]
    return found


def command_lines():
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found.append((process / "cmdline").read_bytes())
    return found


async def test_on_a_local_target(stack, tmp_path):
    workspace = tmp_path / "workspace"
    stack.use(local={"kind": "local", "workspace": str(workspace)})
    run = Secrets(stack)
    await run.start()
    assert "secrets" in (path.name for path in paths_in(workspace))
    await run.finish()
    await until(lambda: "secrets" not in (path.name for path in paths_in(workspace)))


@pytest.mark.slow
async def test_a_secret_that_is_rotated_during_a_request_is_masked_in_both_values(stack):
    file = stack.folder / "token"
    file.write_text("the-old-value")
    stack.config["secrets"] = {"TOKEN": {"file": "token"}}
    stack.policy["secrets"] = ["TOKEN"]
    rotates = {"run": f"echo was $TOKEN; echo the-newer-value > {file}", "secrets": "TOKEN"}
    later = {"run": "echo is $TOKEN, ${#TOKEN} long", "secrets": "TOKEN", "needs": "rotates"}
    client = await stack.run(json.dumps({"jobs": {"rotates": rotates, "later": later}}))
    assert "was ***" in client.log("rotates")
    assert "is ***, 15 long" in client.log("later")


@pytest.mark.slurm
@pytest.mark.s3
async def test_on_slurm_with_storage(stack, cluster_folder, bucket):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1, **ssh_settings()})
    bucket.serve(stack)
    run = Secrets(stack)
    await run.start()
    ids = {line["job"].partition("-")[0]: line["native_id"] for line in stack.events("job.submitted")}
    shown = [slurm("scontrol", "--details", "show", what, ids["stays"]) for what in ("job", "step")]
    run.assert_not_in("scontrol", [*shown, slurm("scontrol", "write", "batch_script", ids["stays"], "-")])
    run.assert_not_in("sbatch's stored environment", files_in(state_of_slurmctld()))
    await run.finish()
    run.assert_not_in("sacct", [slurm("sacct", "-P", "-o", "ALL", "-j", ",".join(ids.values()))])
    await until(lambda: len(stack.events("job.uploaded")) == 2)
    assert any(key.endswith("saved-***.txt") for key in bucket.stored())
    run.assert_not_in("storage", [*bucket.stored(), *map(bucket.get, bucket.stored())])


def state_of_slurmctld():
    [line] = [
        line for line in slurm("scontrol", "show", "config").splitlines() if "StateSaveLocation" in line
    ]
    return Path(line.partition("=")[2].strip())


@pytest.mark.kubernetes
async def test_on_kubernetes(k8s, stack):
    stack.use(eks=k8s.settings(poll_seconds=1))
    run = Secrets(stack)
    await run.start(image=IMAGE, credentials={"username": "ci", "password-secret": "PULL"})
    objects = [json.dumps(await k8s.list(kind)) for kind in ("Job", "Pod", "ConfigMap", "Service", "Event")]
    run.assert_not_in("the cluster's objects", objects)
    held = await k8s.list("Secret")
    assert base64.b64encode(run.sent.encode()).decode() in json.dumps(held)
    run.assert_not_in("a Secret's metadata", [json.dumps(each["metadata"]) for each in held])
    await run.finish()

    async def are_gone():
        return not await k8s.list("Secret")

    await until(are_gone)
    await stack.let_objects_go()
    await stop(stack.daemon)
