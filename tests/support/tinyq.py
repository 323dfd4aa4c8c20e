"""A whole kind of target on the batch layer, for the scheduler of tinyq.sh. Its jobs really run."""

import math
from pathlib import Path
from shlex import join
from typing import Literal

import pytest

from runferry.errors import InputError
from runferry.model.config.sections import BatchConfig
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES
from runferry.model.data.state import Demand
from runferry.targets import kinds
from runferry.targets.batch import scripts
from runferry.targets.batch.commands import Commands, clean_environment
from runferry.targets.batch.scheduler import Forgotten, Listed, Scheduler
from runferry.targets.batch.target import BatchTarget
from runferry.targets.hosts import open_host
from runferry.targets.interface import Diagnosis, Observation, Refused
from runferry.targets.shell import SCRIPTS, Piece
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import MAIN_LOG, Layout
from tests.support.slurm import driving

POLICY_KEYS = kinds.PolicyKeys(partitions=True, accounts=False, qos=False)


class TinyqConfig(BatchConfig):
    kind: Literal["tinyq"] = "tinyq"
    spool: str


def tinyq(config, *arguments):
    return join(["bash", str(Path(__file__).with_suffix(".sh")), config.spool, *arguments])


def make_submission(config, layout, launch):
    folder, seconds = layout.attempt(launch.mark), math.ceil(inspect(config, launch.spec).minutes * 60)
    submit = tinyq(
        config, "submit", launch.mark, str(seconds), f"{folder}/out/{MAIN_LOG}", f"{folder}/job/batch.sh"
    )
    command = f'within 45 env -i "${{job_environment[@]}}" {submit}'
    return scripts.BatchSubmission(launch, command, [Piece(["tinyq/job.sh"])])


class Tinyq(Scheduler):
    name = "tinyq"

    def __init__(self, config, folder):
        self.commands = Commands(folder.host, clean_environment(config, "bash"))
        self.config, self.layout = config, folder.layout

    async def prepare(self, launch):
        return make_submission(self.config, self.layout, launch)

    def read_reply(self, reply):
        if reply.was_killed:
            return None
        return Refused(reply.text) if reply.code else reply.text.strip()

    async def rows(self):
        result = await self.commands.run(tinyq(self.config, "list"))
        return [line.split() for line in result.checked("list jobs").splitlines()]

    async def list_jobs(self):
        return [Listed(job, name) for job, name, _ in await self.rows()]

    async def observe(self, handles):
        live = {name: Observation("running", "R", started_at=int(at)) for _, name, at in await self.rows()}
        return {handle.mark: live.get(handle.mark, Forgotten()) for handle in handles}

    async def cancel(self, marks):
        (await self.commands.run(tinyq(self.config, "kill", *marks))).checked("cancel jobs")
        return {}

    async def diagnose(self, has_workspace):
        yield Diagnosis("tinyq", "ok", f"It has {len(await self.rows())} jobs")


def inspect(config, spec):
    scripts.check_job(config, spec)
    if (spec.nodes or 1) * (spec.tasks_per_node or 1) > 1:
        raise InputError(f"{spec.where}: tinyq runs one task for each job")
    return Demand(minutes=spec.timeout_minutes or DEFAULT_TIMEOUT_MINUTES)


def preview(config, launch):
    layout = Layout.of(config.workspace, launch.mark)
    return scripts.preview(config, layout, make_submission(config, layout, launch))


def open_target(config, site):
    folder = Folder(open_host(config), Layout(config.workspace, site.instance))
    return BatchTarget(config, site, folder, Tinyq(config, folder))


@pytest.fixture
def tinyq_config(tmp_path, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "tinyq", __name__)
    monkeypatch.setitem(SCRIPTS, "tinyq/job.sh", Path(__file__).with_name("tinyq_job.sh").read_text())
    return TinyqConfig(workspace=str(tmp_path / "work space"), spool=str(tmp_path / "tinyq"))


@pytest.fixture
async def tinyq_target(tinyq_config, tmp_path):
    async with driving(tinyq_config, tmp_path) as driver:
        yield driver
