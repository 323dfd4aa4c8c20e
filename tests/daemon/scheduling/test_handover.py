"""Outputs, files and summaries on their way from job to job, through the whole daemon on virtual time."""

import asyncio
import json

from runferry.client.output import step
from runferry.model.data.marks import job_id_of
from runferry.model.protocol.reply import decode_reply
from tests.support.simulation.cluster import SimulatedTarget
from tests.support.simulation.world import simulated

BUILD = {"OUTPUT": "version={mark}", "BUILT": "{mark}", "artifacts": "built"}
VERSION = "${{ needs.build.outputs.version }}"
TAKER = {"needs": "build", "download": "build", "GOT": VERSION}


def run_of(world, key):
    return [run for run in world.cluster.runs if job_id_of(run.mark).startswith(key)][-1]


def assert_handed_over(world, key):
    mark, run = run_of(world, "build").mark, run_of(world, key)
    assert (run.env["GOT"], run.downloaded) == (mark, {"built": (0o750, mark.encode())})


def output(name, key="build"):
    return f"${{{{ needs.{key}.outputs.{name} }}}}"


@simulated
async def test_values_stay_text_and_a_job_that_cannot_have_them_says_why(world, tmp_path):
    world.policy["images"] = ["none", "ghcr.io/acme/*"]
    written = "\n".join(
        [
            "text<<E\n$(id)  '$ {{ x }}'\n2\nE".replace("$ {{", "${{ '${{' }}"),
            "yes=true\nno=false\nours=ghcr.io/acme/app:1\ntheirs=ghcr.io/evil/app:1\nleak=x{secret}",
        ]
    )
    jobs = {
        "text": {"GOT": f"<{output('text')}>", "if": output("yes"), "image": output("ours")},
        "left-out": {"if": output("no"), "GOT": output("absent")},
        "negated": {"if": "${{ !needs.build.outputs.no }}"},
        "no-truth": {"if": output("ours")},
        "missing": {"GOT": output("txet")},
        "secret": {"GOT": output("leak")},
        "forbidden": {"image": output("theirs")},
        "no-image": {"image": output("text")},
    }
    jobs = {key: job | {"needs": "build"} for key, job in jobs.items()}
    build = {"OUTPUT": written, "SUMMARY": "### Built with {secret}", "secrets": "TOKEN"}
    posted = await world.run({"build": build, **jobs, "after": {"needs": "left-out"}})

    text = "$(id)  '${{ x }}'\n2"
    assert run_of(world, "text").env["GOT"] == f"<{text}>"
    expected = {
        "text": ("success", ""),
        "negated": ("success", ""),
        "left-out": ("skipped", "since needs.build.outputs.no is false"),
        "after": ("skipped", "left-out"),
        "no-truth": ("failure", "'if' needs true or false"),
        "missing": ("failure", "the output 'txet' of build, which is missing. Did you mean 'text'?"),
        "secret": ("failure", "the output 'leak' of build, which was refused: it holds a secret"),
        "forbidden": ("failure", "ghcr.io/evil/app:1 is not allowed"),
        "no-image": ("failure", "which is no image"),
    }
    for key, (conclusion, reason) in expected.items():
        job = posted.jobs[key]
        assert (job.conclusion, reason in job.reason) == (conclusion, True), job
    assert len(world.cluster.runs) == 3

    [check] = [check for check in posted.checks if check.name.endswith("/ build")]
    assert "**Summary written by the job**\n\n> ### Built with ***" in check.summary
    files = {"GITHUB_OUTPUT": str(tmp_path / "output"), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    step.report(files, decode_reply(posted.summary.text), None, None)
    outputs = dict(line.split("=", 1) for line in (tmp_path / "output").read_text().splitlines())
    assert json.loads(outputs["outputs"]) == {"build": posted.jobs["build"].outputs}
    assert (posted.jobs["build"].outputs["text"], "leak" in outputs["outputs"]) == (text, False)
    assert "the job build**\n\n> ### Built with ***" in (tmp_path / "summary").read_text()


@simulated
async def test_a_job_never_runs_with_less_than_it_downloads(world):
    givers = {
        "masked": BUILD | {"BUILT": "ELF {secret}", "secrets": "TOKEN"},
        "nothing": {"artifacts": "absent"},
        "skipped": BUILD | {"if": False},
        "garbled": BUILD | {"OUTPUT": "no equals sign"},
        "shards": BUILD | {"matrix": {"n": [1, 2]}},
    }
    takers = {f"from-{key}": {"needs": key, "download": key, "if": "always"} for key in givers}
    takers["ambiguous"] = {"needs": "shards", "GOT": output("version", "shards")}
    jobs = (await world.run(givers | takers)).jobs
    reasons = {
        "from-masked": "Cannot fetch the artifacts of masked: built holds a secret",
        "from-nothing": "no artifact matches absent",
        "from-skipped": "that job did not run",
        "ambiguous": "whose jobs wrote 2 different values",
    }
    for key, reason in reasons.items():
        assert (jobs[key].conclusion, jobs[key].attempts, reason in jobs[key].reason) == ("failure", 0, True)
    assert jobs["garbled"].reason.startswith("GITHUB_OUTPUT has neither")
    assert list(run_of(world, "from-garbled").downloaded) == ["built"]  # a failed job's files are there too
    assert list(run_of(world, "from-shards").downloaded) == ["shards-1/built", "shards-2/built"]
    await world.until(lambda: not world.life.context.record.requests)
    assert not list(world.folder.rglob("handover.tar.gz"))


@simulated
async def test_a_daemon_that_is_killed_between_two_jobs_loses_nothing(world):
    world.start()
    posted = await world.post({"build": BUILD, "test": TAKER})
    world.cluster.stage_seconds[posted.id] = 5

    def stored_jobs():
        return [job for request in world.stored() for job in request.jobs]

    await world.until(lambda: world.cluster.runs)
    await world.until(lambda: stored_jobs()[1].needed_outputs)
    await world.stop()
    assert [job.phase for job in stored_jobs()] == ["done", "waiting"]
    world.cluster.staged.clear()
    await asyncio.sleep(60)
    world.start()
    assert (await posted.ended()).summary.conclusion == "success"
    assert_handed_over(world, "test")


@simulated
async def test_a_carried_job_hands_over_again_unless_its_files_are_gone(world):
    jobs = {"build": BUILD, "steady": TAKER, "flaky": TAKER | {"FLAKY": 3}}
    top = {"name": "ci", "rerun": "failed"}

    async def again(earlier):
        posted = await world.run(jobs, top=top, ci_job=earlier.ci_job.run.rerun())
        assert_handed_over(world, "flaky")
        return posted, [name for name, job in posted.jobs.items() if job.reused_from]

    posted = await world.run(jobs, top=top)
    for _ in range(2):
        posted, carried = await again(posted)
        assert (carried, list(posted.jobs["build"].outputs)) == (["build", "steady"], ["version"])
    for archive in world.folder.rglob("handover.tar.gz"):
        archive.unlink()
    posted, carried = await again(posted)
    assert (carried, posted.summary.conclusion) == ([], "success")


@simulated
async def test_a_pass_is_reused_only_with_the_outputs_that_it_had(world):
    async def reused(**build):
        posted = await world.run({"build": BUILD | build, "test": TAKER | {"reuse": True}, "fresh": TAKER})
        version, fresh = posted.jobs["build"].outputs["version"], run_of(world, "fresh")
        assert (fresh.env["GOT"], fresh.downloaded["built"][1]) == (version, version.encode())
        await world.until(lambda: not world.life.context.record.requests)
        return [name for name, job in posted.jobs.items() if job.reused_from]

    assert await reused(reuse=True) == []
    assert await reused(reuse=True) == ["build", "test"]
    assert await reused() == []  # `build` runs, and writes another version
    assert await reused(reuse=True) == ["build"]  # the latest pass of `test` is for that other version


@simulated
async def test_a_download_on_one_target_does_not_wait_for_the_daemons_copy(world, monkeypatch):
    world.cluster.keeps = True
    may_copy, collect = asyncio.Event(), SimulatedTarget.collect

    async def slow_collect(*arguments):
        await may_copy.wait()
        return await collect(*arguments)

    monkeypatch.setattr(SimulatedTarget, "collect", slow_collect)
    world.start()
    posted = await (await world.post({"build": BUILD, "test": TAKER})).ended()
    assert posted.answer.state == "success"
    assert_handed_over(world, "test")

    world.life.kill()
    await asyncio.wait([world.life.task])
    assert not list(world.folder.rglob("artifacts/built"))
    may_copy.set()
    await world.until(lambda: world.life.context and not world.life.context.record.requests)
    assert [path.read_text() for path in world.folder.rglob("artifacts/built")] == [
        run_of(world, "build").mark
    ]


@simulated
async def test_a_job_with_secrets_hands_nothing_over_before_the_daemon_has_seen_it(world):
    world.cluster.keeps = True
    posted = await world.run({"build": BUILD | {"BUILT": "{secret}", "secrets": "TOKEN"}, "test": TAKER})
    assert "holds a secret" in posted.jobs["test"].reason
