"""The follow-up loop alone, over a real record and the sandbox. The test says how each job ends."""

import asyncio
import contextlib
import itertools
import json
import time
from datetime import UTC, datetime

import pytest

from runferry.daemon import followup
from runferry.daemon.core.context import DaemonContext, Status
from runferry.followup.promotion import pin_images
from runferry.github.api import Api, load_app_key
from runferry.github.transport import open_transport
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.state import Deployment, Intent, Request
from runferry.model.data.submission import Submission
from runferry.store.database import connect
from runferry.store.record import Record
from runferry.store.spool import Spool
from runferry.trust.planning import plan_checked
from tests.support.waiting import until

PASSED = Outcome(conclusion="success")
FAILED = Outcome(conclusion="failure", cause="job", reason="Exit code 1")
NODE_DIED = Outcome(conclusion="failure", cause="cluster", reason="A node failed")
FIRST_NIGHT = datetime(2026, 3, 1, 2, tzinfo=UTC).timestamp()


class Night:
    def __init__(self, github, folder, transport):
        self.github, self.folder, self._transport = github, folder, transport
        self.policy = {"targets": ["here"], "issues": True, "bisect": True}
        self.sections = {}
        self._serials = itertools.count(1)
        self._loop = None
        (folder / "app.pem").write_text(github.app_key_pem)

    @property
    def issues(self):
        return self.github.issues(self.github.repo)

    def use(self, images):
        self.sections["registries"] = {images.host: images.settings}
        self.policy["promote"] = [f"{images.repository}*"]

    async def start(self):
        """Again, as after a kill: whatever was not committed is gone."""
        await self.stop()
        github = self.github
        config = Config(
            state_dir=self.folder,
            github={"app_id": github.app_id, "private_key_file": "app.pem", "api_url": github.api_url},
            repos={github.repo.full_name: self.policy},
            targets={"here": {"kind": "local"}},
            **self.sections,
        )
        if not hasattr(self, "_key"):
            self._key = load_app_key(self.folder / "app.pem")
        self.record = Record(connect(self.folder), time.time)
        api = Api(config.github, self._key, self._transport, time.time)
        self.context = DaemonContext(
            config,
            time.time,
            self.record,
            Spool(self.folder, 2**20),
            api,
            {},
            None,
            None,
            Status(time.time),
            None,
        )
        self._loop = asyncio.create_task(followup.run(self.context))

    async def stop(self):
        if self._loop:
            self._loop.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._loop
            self.record.disconnect()
            self._loop = None

    async def admit(self, top, *, file="ci.yml", only=(), job=None, accept_by=0, **origin):
        """Each request is a newer workflow run, a day later."""
        if self._loop is None:
            await self.start()
        serial, repo, config = next(self._serials), self.github.repo, self.context.config
        run_file = json.dumps({"name": "nightly", "jobs": {"test": {"run": "true", **(job or {})}}, **top})
        submission = Submission(
            id=f"request-{serial}",
            queue="runferry",
            accept_by=accept_by,
            file=file,
            files={file: run_file},
            only=only,
        )
        repository = Repository(
            id=repo.id,
            name=repo.full_name,
            installation=self.github.installation(repo).id,
            html_url=f"{self.github.url}/{repo.full_name}",
        )
        usual = {"ref": "refs/heads/main", "event": "schedule", "run_id": serial, "run_attempt": 1}
        origin = Origin(repository=repository, sha=repo.sha, head_sha=repo.sha, actor="ada", **usual | origin)
        checked = plan_checked(config, submission, origin)
        pinned = await pin_images(config, time.time, submission, checked.settings, origin)
        checked = plan_checked(config, submission, origin, pinned, pinned.values())
        intent = Intent(
            submission=submission,
            origin=origin,
            settings=checked.settings,
            check_name=f"runferry: {checked.settings.name}",
            deployment=Deployment(id=serial, created_at=0),
            admitted_at=FIRST_NIGHT + 86400 * (serial - 1),
        )
        request = Request(intent=intent, jobs=checked.jobs, followups=checked.followups)
        self.record.add(request)
        return request

    def end(self, request, outcome, findings=None):
        for job in request.jobs:
            job.phase, job.outcome, job.findings = "done", outcome, findings or Findings()
            self.record.changed(job)
        request.outcome = outcome
        self.record.changed(request)

    async def settled(self, request):
        def is_settled():
            current = self.record.requests[request.id]
            pending = any(followup.status == "pending" for followup in current.followups.values())
            return not (pending or followup.holds_verdict(current)) and current

        await asyncio.sleep(0.01)
        current = await until(is_settled)
        await self.record.commit()
        return current

    async def finish(self, request, outcome, findings=None):
        self.end(request, outcome, findings)
        return await self.settled(request)

    async def run(self, top, outcome, findings=None, **keys):
        return await self.finish(await self.admit(top, **keys), outcome, findings)


@pytest.fixture
async def night(github, tmp_path, monkeypatch):
    monkeypatch.setattr(followup, "LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("runferry.followup.issue.tracker.LOOK_SECONDS", 0.05)
    async with open_transport() as transport:
        night = Night(github, tmp_path, transport)
        try:
            yield night
        finally:
            await night.stop()
