"""The nightly performance example, through the real client and daemon, on the lab's Slurm and registry."""

import json
import secrets
import shutil
import subprocess
import sys
from datetime import datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

import aioboto3
import pytest

from tests.support.lab import ROOT, lab_env
from tests.support.run_files import plan_of
from tests.support.slurm import ssh_settings
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.registry, pytest.mark.s3]

RUN_FILE = "examples/pax/runferry.yml"
TIME_ZONE = "America/Los_Angeles"

# The lab's pyxis starts no container, so these give a task the files of the image that srun was told to use.
PROGRAMS = {
    "srun": """
        for word; do
            case $word in --container-image=*) digest=${{word##*:}} ;; esac
        done
        ROOTFS="{folder}/$digest" exec {srun} "$@"
    """,
    "python3": """
        [ "$RUNFERRY_RANK" != 0 ] || echo "$(cat "$ROOTFS/tag") $RUNFERRY_JOB_ID" >>"{folder}/runs"
        SLOWDOWN=$(cat "$ROOTFS/slowdown") exec {python} "$@"
    """,
    "git": """
        for word; do shift; set -- "$@" "${{word/#\\/opt/$ROOTFS/opt}}"; done
        exec {git} "$@"
    """,
}


class Pax:
    def __init__(self, stack, images, folder):
        self.stack, self.images, self.folder = stack, images, folder
        self.bucket = f"pax-{secrets.token_hex(4)}"
        self.board = folder / "board"
        self.digests = {}
        real = {"srun": shutil.which("srun"), "git": shutil.which("git"), "python": sys.executable}
        (folder / "bin").mkdir()
        for name, text in PROGRAMS.items():
            (folder / "bin" / name).write_text("#!/bin/bash\n" + text.format(folder=folder, **real))
            (folder / "bin" / name).chmod(0o755)
        self._configure()
        example = (
            path for path in (ROOT / "examples/pax").rglob("*") if path.suffix in (".yml", ".py", ".json")
        )
        stack.commit({str(path.relative_to(ROOT)): path.read_text() for path in example})

    def _configure(self):
        stack, images, setup = self.stack, self.images, f"export PATH={self.folder}/bin:$PATH"
        stack.use(dgx={"kind": "slurm", "workspace": str(self.folder / "work"), "setup": [setup]})
        board = {"path": str(self.board), "url": "https://board.example/#scalars&regexInput={folder}"}
        stack.env |= lab_env("s3")
        stack.config |= {
            "time_zone": TIME_ZONE,
            "storage": {"bucket": self.bucket},
            "registries": {images.host: images.settings},
            "destinations": {"tensorboard": board | ssh_settings()},
        }
        stack.policy |= {"badges": True, "issues": True, "bisect": True, "workflow_run": ["pax.yml"]}
        stack.policy |= {"publish": ["tensorboard"], "promote": [images.repository]}

    def build(self, day, slowdown):
        """Push a nightly image, in which /opt/paxml has moved on and /opt/praxis has not."""
        tag = f"nightly-2026-03-{day:02}"
        digest = self.digests[day] = self.images.push(tag, ("amd64", "arm64"))
        self.images.tag(digest, "latest")
        root = self.folder / digest.removeprefix("sha256:")
        for name, commit in (("paxml", commit_of(day)), ("praxis", "f" * 40)):
            subprocess.run(["git", "init", "-q", "--template=", root / "opt" / name], check=True)
            (root / "opt" / name / ".git/HEAD").write_text(commit + "\n")
            with (root / "opt" / name / ".git/config").open("a") as config:
                config.write(f'[remote "origin"]\nurl = https://ci:hunter2@github.com/google/{name}.git\n')
        (root / "tag").write_text(tag)
        (root / "slowdown").write_text(str(slowdown))

    def night(self, publish="true"):
        github = self.stack.github
        build = github.start_job(event="schedule", workflow=".github/workflows/build.yml")
        job = github.start_job(triggered_by=build.run, workflow=".github/workflows/pax.yml")
        image = f"IMAGE={self.images.repository}:latest"
        return self.stack.client("submit", RUN_FILE, "--var", image, "--var", f"PUBLISH={publish}", job=job)

    @property
    def runs(self):
        """The day of the image of each training run so far."""
        return [int(line.split()[0][-2:]) for line in (self.folder / "runs").read_text().splitlines()]

    async def badge(self):
        async with aioboto3.Session().client("s3") as s3:
            key = "runferry/badges/sandbox/repo/main/pax.json"
            return json.loads(await (await s3.get_object(Bucket=self.bucket, Key=key))["Body"].read())


def commit_of(day):
    return f"{day:02}" * 20


def today():
    return datetime.now(ZoneInfo(TIME_ZONE)).date().isoformat()


@pytest.fixture
async def pax(cluster_folder, stack, images, monkeypatch):
    for name, value in lab_env("s3").items():
        monkeypatch.setenv(name, value)
    pax = Pax(stack, images, cluster_folder)
    async with aioboto3.Session().client("s3") as s3:
        await s3.create_bucket(Bucket=pax.bucket)
    await stack.start()
    return pax


def test_a_run_by_hand_leaves_the_nightlys_issue_alone():
    paths = (ROOT / "examples/pax/baselines").iterdir()
    plan = plan_of((ROOT / RUN_FILE).read_text(), files={str(path.relative_to(ROOT)): "{}" for path in paths})
    assert plan.settings.issue.when.events == ("workflow_run",)


async def test_a_faster_image_is_published_verified_and_badged(pax, stack, images):
    pax.build(1, slowdown=-0.1)
    days = {today()}
    client = await pax.night().ended()
    assert client.code == 0, client.output
    assert "step 500: loss 1.200" in client.log("train-2")
    assert images.pull("latest-verified") == pax.digests[1]

    [day] = pax.board.iterdir()
    assert day.name in days | {today()}
    events = day.glob("PAX/*/tb/train/events.out.tfevents.*")
    assert sorted(path.relative_to(day).parts[1] for path in events) == ["train-1", "train-2"]
    summary = stack.check("runferry: pax").summary
    assert f"(https://board.example/#scalars&regexInput={quote(f'{day.name}/PAX', safe='')})" in summary
    assert "| 8 | 8.8 | +10.0% |" in summary

    baseline = json.loads((client.out / "train-1/baseline.json").read_text())
    assert (baseline["step_time_avg"], baseline["end_step"]) == (pytest.approx(8.8), 500)
    assert (client.out / "sitrep.json").exists()
    await stack.daemon.event("badge.written")
    badge = await pax.badge()
    assert (badge["label"], "green" in badge["color"]) == ("Pax", True)
    assert stack.github.issues(stack.github.repo) == []


async def test_a_slowdown_among_16_images_is_traced_in_6_runs_though_the_daemon_is_killed(pax, stack, images):
    for day in range(1, 17):
        pax.build(day, slowdown=0.06 if day >= 11 else 0)
    images.tag(pax.digests[1], "latest-verified")

    client = await pax.night().ended()
    assert client.code == 1, client.output
    assert "6.0% below the baseline" in client.jobs["train (1)"]["reason"]
    assert not pax.board.exists()
    [issue] = stack.github.issues(stack.github.repo)
    assert (issue.title, issue.labels) == ("Nightly Pax performance test failed", ["Nightly-CI"])
    assert f"/actions/runs/{client.ci_job.run.id}" in issue.body

    await until(lambda: len(pax.runs) >= 2 + 3, "the third rerun", seconds=120)
    assert not issue.comments
    await stack.crash()
    [comment] = await until(lambda: issue.comments, "the bisection", seconds=180)
    assert pax.runs[:3] == [16, 16, 1]
    assert len(pax.runs[2:]) <= 6
    assert f"The first bad image is {images.repository}:nightly-2026-03-11." in comment.body
    assert f"(https://github.com/google/paxml/compare/{commit_of(10)}...{commit_of(11)})" in comment.body
    assert "| /opt/praxis | unchanged at `ffffffffffff` |" in comment.body
    assert "hunter2" not in comment.body
    check = await stack.shown("runferry: pax", "The first bad image is")
    assert check.conclusion == "failure"
    assert len(stack.github.checks(stack.github.repo)) == 3, "reruns show nowhere on GitHub"
    assert (await pax.badge())["color"] == "red"

    pax.build(17, slowdown=0)
    client = await pax.night(publish="false").ended()
    assert client.code == 0, client.output
    assert (issue.state, len(issue.comments)) == ("closed", 2)
    assert "| 8 | 8 | +0.0% | ▁█ |" in stack.check("runferry: pax").summary
    assert images.pull("latest-verified") == pax.digests[1]
    assert (await pax.badge())["color"] == "red"
