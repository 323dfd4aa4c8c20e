"""A pass stands for everything that the job could see, under `reuse` and in a re-run alike."""

import dataclasses
import random
import typing
from types import SimpleNamespace

import pytest

from runferry.daemon.reuse import inputs
from runferry.model.config.sections import TargetConfig
from runferry.model.data.plan import JobSpec, Reuse
from runferry.model.rules import pass_keys
from runferry.model.rules.needs import Needs
from runferry.sandbox.commits import File
from runferry.targets.interface import Launch
from tests.daemon.reuse.test_reruns import ran
from tests.support.replies import a_job, a_request
from tests.support.simulation.world import SECRET, simulate, simulated

BOTH_SCOPES = pytest.mark.parametrize("scope", ["reuse", "rerun"])


class Story:
    """Runs the same jobs again and again: in new workflow runs with `reuse`, or in re-runs of a failure."""

    def __init__(self, world, scope, jobs):
        self.world, self.scope, self.jobs, self.vars, self.posted = world, scope, jobs, {}, None

    async def run(self):
        """Returns the names of the jobs that ran."""
        if self.scope == "reuse":
            jobs = {key: {"reuse": True} | job for key, job in self.jobs.items()}
            self.posted = await self.world.run(jobs, vars=self.vars)
        else:
            jobs, top = self.jobs | {"red": {"EXIT": 1}}, {"name": "ci", "rerun": "failed"}
            ci_job = self.posted and self.posted.ci_job.run.rerun()
            self.posted = await self.world.run(jobs, top=top, ci_job=ci_job, vars=self.vars)
        return set(ran(self.world, self.posted)) - {"red"}

    async def says(self, name, words):
        def checks():
            return [
                each for each in self.posted.checks if each.name.endswith(f"/ {name}") and each.conclusion
            ]

        await self.world.until(checks)
        return words in checks()[0].summary.replace("\\", "")


@BOTH_SCOPES
@simulated
async def test_a_job_runs_under_another_setup_and_not_for_another_pace(world, scope):
    story, target = Story(world, scope, {"a": {}}), world.config["targets"]["dgx"]
    await story.run()
    target["max_jobs"] = 7
    await world.stop()
    assert await story.run() == set()
    target["setup"] = ["module load cuda/13"]
    await world.stop()
    assert await story.run() == {"a"}
    assert await story.says("a", "since `setup` on dgx has changed")


@BOTH_SCOPES
@simulated
async def test_a_job_runs_with_another_secret_of_which_the_record_has_no_plain_digest(world, scope):
    story = Story(world, scope, {"a": {"secrets": "TOKEN"}, "b": {}})
    await story.run()
    assert await story.run() == set()
    stored = world.stored()[0].jobs[0].inputs["the secret TOKEN"]
    (world.folder / "token").write_text("rotated-value")
    assert await story.run() == {"a"}
    assert await story.says("a", "since the secret TOKEN has changed")

    other_app = type(world.life.context.maskers)(None, None, bytes(32))
    assert stored == world.life.context.maskers.digest(SECRET) != other_app.digest(SECRET)


@BOTH_SCOPES
@simulated
async def test_a_pass_stands_for_the_secret_of_its_launch_and_not_of_its_admission(world, scope):
    story = Story(world, scope, {"first": {"SECONDS": 5}, "a": {"needs": "first", "secrets": "TOKEN"}})
    take = world.cluster.take

    def take_and_rotate(mark, env, secret):
        (world.folder / "token").write_text(SECRET if secret else "only-for-a-moment")
        return take(mark, env, secret)

    world.cluster.take = take_and_rotate
    await story.run()
    world.cluster.take = take
    assert await story.run() == {"a"}


@simulated
async def test_a_test_runs_if_the_build_that_it_downloads_ran_again(world):
    build = {"BUILT": "{mark}", "artifacts": "built"}
    story = Story(
        world, "reuse", {"build": build | {"reuse": False}, "test": {"needs": "build", "download": "build"}}
    )
    await story.run()
    assert await story.run() == {"build", "test"}
    assert await story.says("test", "since build runs again")


@simulated
async def test_a_variable_of_the_run_counts_where_the_definition_names_it(world):
    jobs = {"picks": {"reuse": True, "run": 'pytest -m "$GITHUB_EVENT_NAME"'}, "other": {"reuse": True}}
    jobs["longer-name"] = {"reuse": True, "run": "echo $GITHUB_EVENT_NAME_2 $GITHUB_RUN_ATTEMPT"}
    await world.run(jobs, ci_job=world.github.start_job(event="workflow_dispatch"))
    story = Story(world, "reuse", jobs)
    assert await story.run() == {"picks"}
    assert await story.says("picks", "GITHUB_EVENT_NAME (named in its definition) has changed")
    assert await story.run() == set()


@simulated
async def test_a_variable_of_the_run_counts_where_a_file_that_counts_names_it(world):
    picking = 'pytest -m "$GITHUB_EVENT_NAME"'
    world.github.repo.commit({"a/test.sh": picking, "b/test.sh": "", ".github/workflows/ci.yml": picking})
    jobs = {
        "a": {"reuse": {"paths": "a"}},
        "b": {"reuse": {"paths": ["b", ".github"]}},
        "whole": {"reuse": True},
    }
    await world.run(jobs, ci_job=world.github.start_job(event="workflow_dispatch"))
    story = Story(world, "reuse", jobs)
    assert await story.run() == {"a", "whole"}
    assert await story.says("whole", "GITHUB_EVENT_NAME (named in a/test.sh) has changed")


@BOTH_SCOPES
@simulated
async def test_an_image_that_cannot_be_shown_to_be_the_same_is_not_taken_for_it(world, scope):
    pinned = f"jax@sha256:{'0' * 64}"
    jobs = {"tag": {"image": "jax:latest"}, "after": {"needs": "tag"}, "pinned": {"image": pinned}}
    story = Story(world, scope, jobs)
    await story.run()
    assert await story.run() == {"tag", "after"}
    assert await story.says("tag", "since the digest of jax:latest is unknown")


@BOTH_SCOPES
@simulated
async def test_a_digest_that_the_job_learned_is_compared_with_that_of_now(world, scope):
    pick = {"OUTPUT": "image=jax:picked"}
    jobs = {
        "a": {"image": "jax:latest"},
        "pick": pick,
        "b": {"needs": "pick", "image": "${{ needs.pick.outputs.image }}"},
    }
    story, world.cluster.images = Story(world, scope, jobs), {"jax:latest": "1", "jax:picked": "1"}
    await story.run()
    assert await story.run() == set()
    for name, image in (("a", "jax:latest"), ("b", "jax:picked")):
        world.cluster.images[image] = "2"
        assert await story.run() == {name}
        assert await story.says(name, f"since the image {image} has changed")


@simulated
async def test_a_job_runs_after_a_new_run_of_one_that_left_files_in_the_shared_folder(world):
    jobs = {"fill": {"SHARES": 1, "reuse": False}, "read": {"needs": "fill"}}
    jobs |= {"names-it": {"run": "echo $RUNFERRY_SHARED"}, "after": {"needs": "names-it", "reuse": False}}
    story = Story(world, "reuse", jobs)
    await story.run()
    assert await story.run() == {"fill", "read", "after"}


def _change_target(story, word):
    story.world.config["targets"]["dgx"]["setup"] = [f"module load {word}"]


def _change_job(key, make_value, name="test"):
    return lambda story, word: story.jobs[name].update({key: make_value(word)})


CHANGES = {
    "run": _change_job("run", "echo {}".format),
    "env": _change_job("X", str),
    "image": _change_job("image", lambda word: f"jax@sha256:{word:0>64}"),
    "cpus": _change_job("cpus_per_node", int),
    "slurm": _change_job("slurm", lambda word: {"constraint": word}),
    "folder": _change_job("working_directory", str),
    "upstream": _change_job("run", "make {}".format, "build"),
    "var": lambda story, word: story.vars.update(V=word),
    "secret": lambda story, word: (story.world.folder / "token").write_text(f"secret-{word}"),
    "setup": _change_target,
}
CHANGES_OF_FILES = {
    "file": lambda word: {"tests/a.py": word},
    "new file": lambda word: {f"tests/{word}": ""},
    "behind a link": lambda word: {"data/a": word},
    "attributes": lambda word: {".gitattributes": f"*.{word} text"},
    "file upstream": lambda word: {"src/a.c": word},
}


@pytest.mark.slow
@BOTH_SCOPES
@pytest.mark.parametrize("seed", range(2))
def test_whichever_one_input_changes_the_job_runs_and_otherwise_it_does_not(scope, seed):
    dice = random.Random(seed)

    async def change_one_at_a_time(world):
        world.github.repo.commit({"src/a.c": "", "tests/a.py": "", "tests/link": File.symlink("../data/a")})
        jobs = {"build": {}, "test": {"needs": "build", "secrets": "TOKEN"}}
        names = list(CHANGES)
        if scope == "reuse":
            jobs["build"]["reuse"], jobs["test"]["reuse"] = {"paths": "src"}, {"paths": "tests"}
            names += CHANGES_OF_FILES
        story = Story(world, scope, jobs)
        await story.run()
        for number, name in enumerate(dice.sample(names, len(names))):
            word = f"{dice.randrange(1, 10)}{number:02}"
            if name in CHANGES:
                CHANGES[name](story, word)
            else:
                world.github.repo.commit(CHANGES_OF_FILES[name](word))
            await world.stop()
            assert "test" in await story.run(), name
            assert await story.says("test", "has changed"), name
            if dice.random() < 0.3:
                world.github.repo.commit({"README.md": word})
                assert await story.run() == set(), name

    simulate(change_one_at_a_time, seed)


def _definition(**changes):
    build, test = a_job("build"), a_job("test")
    test.spec = test.spec.model_copy(update=changes)
    return pass_keys.definition(a_request([build, test]), test, Needs([build, test]))


def test_every_field_of_a_job_counts_or_is_listed():
    others = {"env": {"A": "1"}, "awaited": {"a": "b"}, "needs": ("build",), "reuse": Reuse()}
    for name in JobSpec.model_fields:
        counts = _definition(**{name: others.get(name, "other")}) != _definition()
        assert counts != (name in pass_keys.NOT_COMPARED), name
    assert JobSpec.model_fields.keys() >= pass_keys.NOT_COMPARED


def _launch_inputs(section, **changes):
    launch = dataclasses.replace(Launch("request", a_job("a").spec, "mark"), **changes)
    context = SimpleNamespace(
        config=SimpleNamespace(targets={"dgx": section}), maskers=SimpleNamespace(digest=str)
    )
    return inputs._launch_inputs(context, launch, "dgx")


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_every_field_of_a_launch_and_of_a_target_counts_or_is_listed():
    sections = [kind.model_construct() for kind in typing.get_args(typing.get_args(TargetConfig)[0])]
    for section in sections:
        for name in type(section).model_fields:
            counts = _launch_inputs(section.model_copy(update={name: "other"})) != _launch_inputs(section)
            assert counts != (name in inputs.TARGET_NOT_COMPARED), name
    assert {name for each in sections for name in type(each).model_fields} >= inputs.TARGET_NOT_COMPARED

    # Admission has no launch yet. It must give each field that counts its value, or no pass would ever match.
    fields = {field.name for field in dataclasses.fields(Launch)}
    assert fields ^ inputs.LAUNCH_NOT_COMPARED == {"secrets"}
    assert _launch_inputs(sections[0], secrets={"A": "1"}) != _launch_inputs(sections[0])


def test_ids_and_the_variables_of_the_run_are_no_part_of_a_definition():
    def definition(word):
        build, test = a_job("build"), a_job("test")
        build.spec = build.spec.model_copy(update={"id": f"build-{word}"})
        env = {
            "OWN": f"test-{word}",
            "NEEDED": f"build-{word}",
            "GITHUB_ACTOR": word,
            "V": f"output-0-for-test-{word}",
        }
        awaited = {env["V"]: "needs.build.outputs.v"}
        changes = {"id": f"test-{word}", "needs": ("build",), "env": env, "awaited": awaited}
        test.spec = test.spec.model_copy(update=changes)
        request = a_request([build, test])
        origin = request.origin.model_copy(update={"actor": word})
        request.intent = request.intent.model_copy(update={"origin": origin})
        return pass_keys.definition(request, test, Needs(request.jobs))

    assert definition("a") == definition("b")
