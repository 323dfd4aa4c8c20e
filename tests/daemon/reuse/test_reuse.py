"""With `reuse`, the same job is not run twice on the same code, and no pass stands in for anything else."""

import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from runferry.daemon.reuse import finder, inputs
from runferry.model.config.sections import LocalConfig
from runferry.model.data.marks import make_mark
from runferry.model.data.origin import MANUAL
from runferry.model.data.plan import Promote, Reuse, RunBody, ScriptBody, When
from runferry.model.data.tree import Tree, TreeEntry
from runferry.model.rules.needs import Needs
from runferry.operator import status
from runferry.sandbox.faults import Fault
from runferry.targets.interface import Launch
from runferry.targets.kubernetes.rendering.render import render
from runferry.trust.policy import Refusal
from tests.daemon.reuse.test_reruns import ran
from tests.support.kubernetes import INSTANCE, config_of, spec_of
from tests.support.replies import a_job, a_request
from tests.support.simulation.world import simulated

SAME = {"reuse": True, "LINES": 2}
PIPELINE = {
    "build": {"reuse": {"paths": ["src/**", "!src/*.md"]}, "LINES": 2, "gpus_per_node": 8, "SECONDS": 45},
    "test": {"reuse": {"paths": "tests"}, "needs": "build", "BUILD": "${{ needs.build.id }}"},
    "lint": {},
}
FILES = {"src/a.c": "1", "src/notes.md": "1", "tests/a.py": "1"}


async def names_run(world, jobs, **settings):
    return set(ran(world, await world.run(jobs, **settings)))


@simulated
async def test_only_jobs_whose_files_changed_run_with_everything_downstream(world):
    repo = world.github.repo
    repo.commit(FILES)
    first = await world.run(PIPELINE, ci_job=world.github.start_job(pull=world.github.open_pull(repo)))
    await world.stop()

    repo.commit({"README.md": "2", "src/notes.md": "2"})
    second = await world.run(PIPELINE)
    assert (second.summary.conclusion, set(ran(world, second))) == ("success", {"lint"})
    assert [job.reused_from for job in second.jobs.values()] == [first.id, first.id, None]
    assert "0.10 GPU-hours saved" in second.summary.summary
    await world.until(lambda: any(check.name.endswith("/ build") for check in second.checks))
    [shown], [passed] = ([c for c in each.checks if c.name.endswith("/ build")] for each in (second, first))
    assert (f"/runs/{passed.id}" in shown.summary, "line 1" in shown.text) == (True, True)
    lines = status.usage(world.stored(), 0, world.now())["usage"]
    assert sum(line["saved_gpu_hours"] for line in lines) == pytest.approx(0.1, abs=0.005)

    repo.commit({"tests/b.py": "new"})
    runs = ran(world, await world.run(PIPELINE))
    assert runs.keys() == {"test", "lint"}
    assert runs["test"].env["BUILD"] == ran(world, first)["build"].env["RUNFERRY_JOB_ID"]
    repo.commit({"src/a.c": "2"})
    assert await names_run(world, PIPELINE) == {"build", "test", "lint"}


@simulated
async def test_a_pass_lasts_for_its_age_and_until_a_failure(world):
    jobs = {"a": SAME | {"FLAKY": 1}}
    failed = await world.run(jobs)
    passed = await world.run(jobs, ci_job=failed.ci_job.run.rerun())
    assert (passed.summary.conclusion, await names_run(world, jobs)) == ("success", set())

    nightly = await world.run(jobs, ci_job=world.github.start_job(event="schedule"))
    assert (nightly.summary.conclusion, "is scheduled" in nightly.summary.summary) == ("failure", True)
    assert await names_run(world, jobs) == {"a"}

    first = await world.run({"a": SAME})
    assert await names_run(world, {"a": SAME | {"reuse": {"max-age-hours": 0.01}}}) == set()
    then = world.now()
    await world.until(lambda: world.now() > then + 36)
    assert await names_run(world, {"a": SAME | {"reuse": {"max-age-hours": 0.01}}}) == {"a"}
    assert await names_run(world, {"a": SAME}, ci_job=first.ci_job.run.rerun(), top=first.run_file) == {"a"}


@simulated
async def test_what_follows_a_reused_job_waits_for_an_upstream_job_that_runs(world):
    jobs = {"build": {"SECONDS": 5}, "test": SAME | {"needs": "build"}, "report": {"needs": "test"}}
    await world.run(jobs)
    runs = ran(world, await world.run(jobs))
    assert runs.keys() == {"build", "report"}
    assert runs["report"].submitted_at >= runs["build"].ends_at


@simulated
async def test_a_reused_job_hands_over_and_a_job_with_other_outputs_runs(world):
    build = SAME | {"OUTPUT": "mark={mark}", "BUILT": "{mark}", "artifacts": "built"}
    test = SAME | {"needs": "build", "download": "build", "GOT": "${{ needs.build.outputs.mark }}"}
    jobs = {"build": build, "test": test}
    first = await world.run(jobs)
    await world.until(lambda: not world.life.context.record.requests)
    assert await names_run(world, jobs) == set()

    mark = ran(world, first)["build"].mark
    [run] = ran(world, await world.run(jobs | {"test": test | {"OTHER": 1}})).values()
    assert (run.env["GOT"], run.downloaded["built"][1]) == (mark, mark.encode())

    assert await names_run(world, jobs | {"build": build | {"reuse": False}}) == {"build", "test"}
    posted = await world.run(jobs)
    assert ran(world, posted).keys() == {"test"}, "its pass was given the mark of another build"
    assert "another run of build: test" in posted.summary.summary


@pytest.mark.parametrize("build_reuses", [False, True])
@simulated
async def test_a_job_runs_if_one_upstream_is_given_other_outputs(world, build_reuses):
    pick = {"OUTPUT": "version={mark}"}
    build = {"needs": "pick", "reuse": build_reuses, "VERSION": "${{ needs.pick.outputs.version }}"}
    jobs = {"pick": pick, "build": build, "test": SAME | {"needs": "build"}}
    await world.run(jobs)
    assert await names_run(world, jobs) == {"pick", "build", "test"}

    jobs["pick"] = pick | SAME
    await world.run(jobs)
    assert await names_run(world, jobs) == (set() if build_reuses else {"build"})


@pytest.mark.parametrize("with_image", ["build", "test"])
@simulated
async def test_a_pass_is_not_stored_if_a_tag_moved_while_the_job_waited(world, monkeypatch, with_image):
    digest = "old"

    async def resolve(_):
        return SimpleNamespace(version=digest)

    monkeypatch.setattr(inputs, "open_registry", lambda *_: nullcontext(SimpleNamespace(resolve=resolve)))
    world.config["registries"] = {"ghcr.io": {}}
    jobs = {"build": {"SECONDS": 5}, "test": SAME | {"needs": "build"}}
    jobs[with_image] = jobs[with_image] | {"image": "ghcr.io/acme/jax:latest"}
    world.start()
    posted = await world.post(jobs)
    await world.until(lambda: world.logged("request.admitted"))
    digest = "new"
    await posted.ended()

    digest = "old"
    assert [await names_run(world, jobs) for _ in "ab"] == [{"build", "test"}, {"build"}]
    digest = "new"
    assert await names_run(world, jobs) == {"build", "test"}


@simulated
async def test_nothing_is_reused_downstream_of_a_tag_that_came_from_an_output(world):
    jobs = {
        "build": SAME | {"OUTPUT": "image=jax:latest"},
        "test": SAME | {"needs": "build", "image": "${{ needs.build.outputs.image }}"},
        "report": SAME | {"needs": "test"},
    }
    await world.run(jobs)
    assert await names_run(world, jobs) == {"test", "report"}


@simulated
async def test_a_job_runs_to_fill_the_shared_folder_for_one_that_runs(world):
    build = SAME | {"SHARES": 1}
    jobs = {"build": build, "pack": SAME | {"needs": "build"}}
    await world.run(jobs)
    assert await names_run(world, jobs) == set()
    posted = await world.run(jobs | {"test": {"needs": "pack"}})
    assert ran(world, posted).keys() == {"build", "pack", "test"}
    assert "may need what it left in" in posted.summary.summary


@simulated
async def test_a_job_runs_and_says_why_where_its_pass_cannot_be_confirmed(world):
    jobs = {"a": SAME, "b": SAME | {"image": "jax:latest"}}
    first = await world.run(jobs)
    await world.until(lambda: not world.life.context.record.requests)
    shutil.rmtree(world.folder / "state" / "requests" / first.id)
    second = await world.run(jobs)
    assert ran(world, second).keys() == {"a", "b"}
    assert "log and files: a" in second.summary.summary and "is unknown: b" in second.summary.summary

    def lose_the_listing(request):
        is_admitted = len(world.logged("request.admitted")) == 3
        return Fault(502) if "/tarball/" in request.path and not is_admitted else None

    world.github.faults.choose = lose_the_listing
    third = await world.run(jobs)
    assert (len(ran(world, third)), "could not be read" in third.summary.summary) == (2, True)


@simulated
async def test_a_glob_without_a_match_and_a_checkout_with_history_are_refused(world):
    world.github.repo.commit(FILES)
    for job, why in [
        ({"reuse": {"paths": ["src/**", "test/**"]}}, "'test/**' in 'reuse: paths' matches no file"),
        ({"reuse": {"paths": ["src/**", "!src"]}}, "'reuse: paths' matches no file"),
        ({"reuse": True, "checkout": {"fetch-depth": 0}}, "fetches history"),
        ({"reuse": {"max-age-hours": 0}}, "a number of hours"),
    ]:
        posted = await world.run({"a": job})
        assert (posted.answer.state, why in posted.answer.description) == ("error", True), posted.answer
    assert not world.cluster.runs


def _key(origin=None, settings=None, submission=None, job=None, upstream=None, files=None):
    """Of a job with `paths` that needs a matrix with its own, in a request with these changes."""
    sibling, build, test = a_job("sibling"), a_job("build"), a_job("test")
    of_matrix = {"key": "build", "reuse": Reuse(paths=("src/**",))}
    sibling.spec = sibling.spec.model_copy(update=of_matrix)
    build.spec = build.spec.model_copy(update=of_matrix | (upstream or {}))
    own = {"needs": ("build",), "reuse": Reuse(paths=("tests", "lib/**"))}
    test.spec = test.spec.model_copy(update=own | (job or {}))
    request = a_request([sibling, build, test])
    parts = {"origin": origin, "settings": settings, "submission": submission}
    changed = {
        name: getattr(request.intent, name).model_copy(update=each or {}) for name, each in parts.items()
    }
    request.intent = request.intent.model_copy(update=changed)
    listed = dict.fromkeys(("src/a.c", "tests/a.py", "README"), "644 1") | {"lib": "160000 1"}
    entries = [TreeEntry(path, *rest.split()) for path, rest in (listed | (files or {})).items() if rest]
    config = SimpleNamespace(targets=dict.fromkeys(("dgx", "other"), LocalConfig(kind="local")))
    inputs._give_inputs(SimpleNamespace(config=config), request, Needs(request.jobs), Tree(entries))
    return test.pass_key


OTHER_JOBS = {
    "repository": {"origin": {"repository": a_request([]).origin.repository.model_copy(update={"id": 999})}},
    "trust": {"origin": {"trusted": False}},
    "definition": {"job": {"body": RunBody(text="other")}},
    "sent file that it uses": {"job": {"body": ScriptBody(path="job.sub", text="other")}},
    "target": {"job": {"target": "other"}},
    "further target": {"job": {"other_targets": ("other",)}},
    "file": {"files": {"tests/a.py": "644 2"}},
    "file's mode": {"files": {"tests/a.py": "755 1"}},
    "file's name": {"files": {"tests/a.py": None, "tests/b.py": "644 1"}},
    "submodule": {"files": {"lib": "160000 2"}},
    "definition upstream": {"upstream": {"body": RunBody(text="other")}},
    "file upstream": {"files": {"src/a.c": "644 2"}},
}


@pytest.mark.parametrize("change", OTHER_JOBS.values(), ids=OTHER_JOBS)
def test_every_part_of_the_key_counts(change):
    assert _key(**change) not in (None, _key())


def test_the_commit_names_and_other_files_do_not_count():
    other_run_file = {"file": "other.yml", "files": {"other.yml": "x"}}
    origin = {"sha": "f" * 40, "ref": "refs/pull/1/merge", "pull_request": 1}
    assert _key() == _key(origin, {"name": "other"}, other_run_file, files={"README": "644 2"})


@pytest.mark.parametrize("whole", [{"upstream": {"reuse": None}}, {"job": {"reuse": Reuse()}}])
def test_a_job_without_paths_counts_with_the_whole_tree(whole):
    assert _key(**whole) != _key(**whole, files={"README": "644 2"})


def test_untrusted_passes_stay_in_their_pull_request_or_branch():
    places = [{"pull_request": 1}, {"pull_request": 2}, {"ref": "refs/heads/a"}, {"ref": "refs/heads/b"}]
    assert len({_key(origin={"trusted": False} | place) for place in places}) == 4


def test_a_glob_must_match():
    with pytest.raises(Refusal, match="matches no file"):
        _key(files={"src/a.c": None})


def test_a_request_that_promotes_takes_no_pass():
    def why(events):
        request = a_request([])
        promote = Promote(image="IMAGE", tags=("good",), when=When(events=events))
        settings = request.intent.settings.model_copy(update={"promote": promote})
        request.intent = request.intent.model_copy(update={"settings": settings})
        return finder.why_never(request, None)

    assert (why(("push",)), why((MANUAL,))) == ("the request promotes an image", None)


def test_on_kubernetes_a_job_with_reuse_takes_no_older_image_of_its_tag_from_the_node():
    def policy(**keys):
        spec = spec_of(run="true", checkout=False, **keys)
        workload = render(config_of(), Launch("r", spec, make_mark(INSTANCE, spec.id, 1))).workload
        return workload["spec"]["template"]["spec"]["containers"][0].get("imagePullPolicy")

    assert policy(image="jax:1", reuse=True) == "Always"
    assert policy(image="jax:1") is policy(image=f"jax@sha256:{'0' * 64}", reuse=True) is None
