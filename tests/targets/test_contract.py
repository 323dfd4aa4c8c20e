"""What targets/interface.py promises, held against every kind of target. Scripts here are for busybox too."""

import asyncio
import hashlib

import pytest

from runferry.targets.interface import Accepted, Deferred, LeaseHeldError
from tests.support.slurm import Driver as BatchDriver


class OnKubernetes:
    """Gives the Kubernetes tests' driver the calls of the one for batch targets."""

    def __init__(self, kube):
        self._kube = kube
        self.collect, self.restart = kube.collect, kube.restart
        kube.start()

    @property
    def target(self):
        return self._kube.target

    def prepare(self, script, files=None, values=None, **keys):
        source = {name: text.encode() for name, text in (files or {}).items()}
        return self._kube.prepare(run=script, source=source, values=values, secrets=[*(values or ())], **keys)

    def adopt(self, run, answer):
        return self._kube.take(run, answer)

    async def start(self, script, **keys):
        run = self.prepare(script, **keys)
        await self.target.stage(run.launch.request_id, run.launch.source)
        return self.adopt(run, (await self.target.submit([run.launch]))[run.launch.mark])

    async def until_logged(self, run, text):
        await run.logged(text)

    async def cancel(self, run):
        run.stopping = True

    async def finish(self, *runs):
        return (await asyncio.gather(*(run.ended() for run in runs)))[0]


@pytest.fixture(
    params=[
        pytest.param("local_target", marks=pytest.mark.slow),
        pytest.param("tinyq_target", marks=pytest.mark.slow),
        pytest.param("slurm_over_ssh", marks=pytest.mark.slurm),
        pytest.param("kube", marks=pytest.mark.kubernetes),
    ]
)
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def cluster(driver):
    return driver if isinstance(driver, BatchDriver) else OnKubernetes(driver)


async def test_a_job_gets_its_source_and_secrets_and_gives_its_log_files_and_code(cluster):
    committed = {"note": "hello\n", "out/old.xml": "stale", "out/rewritten.xml": "same"}
    script = """
        printf same >out/rewritten.xml; test -z "$(ls -A "$RUNNER_TEMP")"; : >"${RUNNER_TEMP:?}/scratch"
        cat note; test "$PWD" = "$GITHUB_WORKSPACE"; echo "${#TOKEN} letters" >&2
        printf new >'out/é w.xml'; printf dated >out/dated.xml; touch -t 200101010000 out/dated.xml
        head -c 5000000 /dev/urandom >big; sha256sum big; printf last
    """
    globs = ["out/*.xml", "big", "missing/*"]
    good = await cluster.start(script, files=committed, values={"TOKEN": "s3cr3t"}, artifacts=globs)
    bad = await cluster.start("exit 200")
    await cluster.finish(good, bad)
    assert (good.outcome.conclusion, good.outcome.exitcode) == ("success", 0)
    assert (bad.outcome.conclusion, bad.outcome.cause, bad.outcome.exitcode) == ("failure", "job", 200)
    files, omissions = await cluster.collect(good, *globs)
    digest = hashlib.sha256(files.pop("big")).hexdigest()
    assert sorted(good.log.splitlines()) == sorted(["hello", "6 letters", f"{digest}  big", "last"])
    assert files == {"out/rewritten.xml": b"same", "out/é w.xml": b"new", "out/dated.xml": b"dated"}
    assert omissions == []
    assert not await cluster.target.release([good.handle, bad.handle])


async def test_a_lost_answer_is_found_and_a_cancelled_job_is_not_green(cluster):
    run = cluster.prepare("trap 'exit 0' TERM; echo up; while :; do sleep 0.1 || :; done")
    never_sent = cluster.prepare("true")
    if run.launch.source:
        await cluster.target.stage(run.launch.request_id, run.launch.source)
    answer = (await cluster.target.submit([run.launch]))[run.launch.mark]
    await cluster.restart()
    found = await cluster.target.find([run.handle, never_sent.handle])
    assert isinstance(answer, Accepted)
    assert found[run.launch.mark].native_id == answer.native_id
    assert isinstance(found.get(never_sent.launch.mark), Deferred | None)  # the proof may take time
    await cluster.until_logged(cluster.adopt(run, found[run.launch.mark]), "up")
    assert {each.mark for each in await cluster.target.leftovers() if each.kind == "job"} == {run.launch.mark}
    await cluster.cancel(run)
    await cluster.finish(run)
    assert (run.outcome.conclusion, run.log.count("up\n")) == ("cancelled", 1)


async def test_one_job_that_is_slow_huge_or_broken_costs_only_itself(cluster):
    slow = await cluster.start("echo up; sleep 600")
    huge = await cluster.start("yes $(printf %099d 0) | head -n 60000 || :; echo end")
    script = "mkdir out; mkfifo out/pipe; ln -s /etc/passwd out/link; echo ok >out/file; exit 1"
    broken = await cluster.start(script, artifacts=["out/*"], logs=["out/*"])
    good = await cluster.start("seq 50; echo ok >report", artifacts=["report"])
    await cluster.until_logged(slow, "up")
    await cluster.finish(good, broken, huge)
    assert (good.outcome.conclusion, good.log.split()) == ("success", [str(n) for n in range(1, 51)])
    assert await cluster.collect(good, "report") == ({"report": b"ok\n"}, [])
    assert (huge.log.count("\n"), huge.log[-4:]) == (60_001, "end\n")
    files, omissions = await cluster.collect(broken, "out/*")
    assert (files, {each.path for each in omissions}) == ({"out/file": b"ok\n"}, {"out/link", "out/pipe"})
    assert not slow.outcome
    await cluster.cancel(slow)
    await cluster.finish(slow)


async def test_the_lease_keeps_a_second_daemon_off_until_it_is_given_up(cluster):
    hold = cluster.target.hold_lease
    for _ in range(3):
        await hold("login1 pid 7", 60)
    with pytest.raises(LeaseHeldError, match="login1 pid 7"):
        await hold("login2 'pid' 8", 60)
    await hold("login2 'pid' 8", 0)  # is not the holder, so gives up nothing
    with pytest.raises(LeaseHeldError):
        await hold("login2 'pid' 8", 60)
    await hold("login1 pid 7", 0)
    await hold("login2 'pid' 8", 60)
    await hold("login2 'pid' 8", 0)
