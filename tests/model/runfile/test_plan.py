import re

import pytest

from runferry.errors import InputError
from runferry.model.data.plan import Badge, Bisect, FailureIssue, Plan, Promote, Publish, Settings, When
from runferry.model.runfile.plan import assign_targets
from tests.support.run_files import plan_of, refusal, with_job

JOBS = "\njobs: {a: {run: make}}"
CHAIN = """
    jobs:
      build: {run: x}
      te: {run: x, needs: build, matrix: {n: [1, 2]}, env: {FROM: "${{ needs.build.id }}"}}
      report: {run: x, needs: [te], if: failure()}
      lint: {script: a.sub}
"""


def test_the_settings_of_a_request_are_read():
    text = """
        name: nightly ${{ vars.MODEL }}
        vars: {IMAGE: "jax:${{ github.ref_name }}", MODEL: pax, PUBLISH: false}
        concurrency: ${{ github.ref }}
        jobs: {a: {run: make}}
        badge: true
        publish: {files: tb/**, to: board, folder: "${{date}}/${{ vars.MODEL }}"}
        on-success:
          promote:
            image: IMAGE
            tags: [ok, "ok-${{ date }}"]
            repository: localhost:5000/acme/jax
            when: {branch: main, var: PUBLISH}
        on-failure:
          issue: {title: Broken, label: CI, when: {event: [schedule, push]}}
          bisect: {image: IMAGE, good: ok, tags: nightly-*, sources: /opt/pax, max-runs: 6}
    """
    plan = plan_of(text, vars={"MODEL": "t5x"})
    assert plan.settings == Settings(
        name="nightly t5x",
        vars={"IMAGE": "jax:main", "MODEL": "t5x", "PUBLISH": "false"},
        concurrency="refs/heads/dev",
        badge=Badge(label="nightly t5x"),
        publish=Publish(files=("tb/**",), to="board", folder="${{ date }}/t5x"),
        promote=Promote(
            image="IMAGE",
            tags=("ok", "ok-${{ date }}"),
            repository="localhost:5000/acme/jax",
            when=When(branches=("main",), var="PUBLISH"),
        ),
        issue=FailureIssue(title="Broken", label="CI", when=When(events=("schedule", "push"))),
        bisect=Bisect(image="IMAGE", good="ok", tags="nightly-*", sources=("/opt/pax",), max_runs=6),
    )
    assert plan.jobs[0].published == ("tb/**",)
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize(
    ("top", "field", "value"),
    [
        ("", "name", "run"),
        ("badge: false", "badge", None),
        (
            "badge: {label: GPU, when: {branch: main}}",
            "badge",
            Badge(label="GPU", when=When(branches=["main"])),
        ),
        ("concurrency: {group: g, cancel-in-progress: true}", "concurrency", "g"),
    ],
)
def test_other_forms_of_settings(top, field, value):
    assert getattr(plan_of(top + JOBS).settings, field) == value


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# nothing", 1, "the run file is empty"),
        ("name: a", 1, "needs the key 'jobs'"),
        ("- a", 1, "takes a mapping"),
        ("jobs: {}", 1, "'jobs' is empty"),
        ("jobs:\n  a:\n", 2, "takes a mapping"),
        ("jobs: {a b: {run: x}}", 1, "give the job a 'name'"),
        ("name: a\n---" + JOBS, 3, "second YAML document"),
        ("on: push" + JOBS, 1, "looks like a workflow"),
        ("name: a\non_failure: {}" + JOBS, 2, "Did you mean 'on-failure'?"),
        ('name: "a\\nb"' + JOBS, 1, "one line"),
        (f"name: {'x' * 101}" + JOBS, 1, "at most 100 characters"),
        ("name: ${{ matrix.n }}" + JOBS, 1, "has no value here"),
        ("vars: {PATH: /x}" + JOBS, 1, "use a job's 'env'"),
        ("vars: {A: [1]}" + JOBS, 1, "a single value"),
        ("concurrency: {group: g, cancel-in-progress: false}" + JOBS, 1, "cannot be false"),
        ("publish: &p {files: a, to: b, folder: c}\non-success: {publish: *p}" + JOBS, 1, "Keep one"),
        ("publish: {files: a, to: b, folder: ../c}" + JOBS, 1, "stays inside"),
        ("vars: {IMAGE: a}\non-success: {promote: {image: IMG, tags: a}}" + JOBS, 2, "mean 'IMAGE'?"),
        ("vars: {I: a}\non-success: {promote: {image: '${{ vars.I }}', tags: a}}" + JOBS, 2, "not an expr"),
        ("vars: {I: a}\non-success: {promote: {image: I, tags: a/b}}" + JOBS, 2, "an image tag"),
        ("on-failure: {issue: {title: a, when: {var: B}}}" + JOBS, 1, "'B' is none"),
        ("on-failure: {issue: {title: a, when: {branch: []}}}" + JOBS, 1, "at least one"),
        ("jobs:\n  build: {run: x}\n  b: {run: x, needs: biuld}", 3, "Did you mean 'build'?"),
        ("jobs:\n  a: {run: x, needs: a}", 2, "a needs a."),
        (
            "jobs:\n  a: {run: x, needs: b}\n  b: {run: x, needs: c}\n  c: {run: x, needs: a}",
            2,
            "a needs b needs c",
        ),
        ("jobs:\n  a: {run: x}\n  b: {run: x, env: {A: '${{ needs.a.id }}'}}", 3, "listed under 'needs'"),
        (CHAIN.replace("if: failure()", "logs: '${{ needs.te.id }}'"), 4, "'te' is a matrix of 2 jobs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_run_file_is_refused_with_its_line_and_cause(text, line, cause):
    message = refusal(text)
    assert message.startswith(f"ci/run.yml:{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("vars: {A: 1}" + JOBS, "A"),
        (JOBS, "ANYTHING"),
        ("vars: {A: 1}\njobs: {a: {run: echo $B}}", "B"),
        ("vars: {A: 1}\njobs: {a: {script: s}}", "IN_SCRIPT"),
    ],
)
def test_a_var_reaches_the_job_as_given(text, name):
    value = "${{ github.ref }} $(id)\n'é"
    [job] = plan_of(text, vars={name: value}, files={"s": "echo ${IN_SCRIPT}"}).jobs
    assert job.env[name] == value


@pytest.mark.parametrize(
    ("vars", "cause"),
    [
        ({"IMGAE": "x"}, "nothing uses it. Did you mean 'IMAGE'?"),
        ({"LD_PRELOAD": "x"}, "changes how programs start"),
        ({"BASH_ENV": "x"}, "changes how programs start"),
        ({"GITHUB_SHA": "x"}, "runferry sets itself"),
        ({"A;B": "x"}, "a variable's name"),
        ({"IMAGE": "a\0b"}, "NUL"),
        ({"IMAGE": "\udce9"}, "UTF-8"),
        ({"IMAGE": "é" * 60_000}, "limit of 100 KiB"),
        ({f"V{n}": "" for n in range(200)}, "limit of 200"),
    ],
)
def test_a_bad_var_is_refused(vars, cause):
    assert cause in refusal("vars: {IMAGE: a}" + JOBS, vars=vars)


def test_a_job_can_look_up_the_id_of_a_job_that_it_needs():
    build, first, _, report, _ = plan_of(CHAIN).jobs
    assert first.env["FROM"] == build.id
    assert (report.needs, report.condition, report.where) == (("te",), "failure", "ci/run.yml:4")


@pytest.mark.parametrize(
    ("only", "names"),
    [
        (["build"], ["build"]),
        (["te"], ["build", "te (1)", "te (2)"]),
        (["te (2)"], ["build", "te (2)"]),
        (["te-1", "build"], ["build", "te (1)"]),
        (["report", "te-1"], ["build", "te (1)", "te (2)", "report"]),
    ],
)
def test_only_takes_the_named_jobs_and_their_needs_unchanged(only, names):
    whole = {job.name: job for job in plan_of(CHAIN).jobs}
    assert plan_of(CHAIN, only=only, files={}).jobs == tuple(whole[name] for name in names)


def test_only_refuses_an_unknown_job():
    assert "--only names 'biuld', which is no job. Did you mean 'build'?" in refusal(CHAIN, only=["biuld"])


def test_a_name_replaces_the_key_and_takes_the_matrix_unless_it_uses_it():
    text = """
        jobs:
          a: {run: x, name: Unit tests, matrix: {n: [1, 1]}}
          b: {run: x, name: "On ${{ matrix.n }} GPUs", matrix: {n: [8]}}
    """
    assert [(job.name, job.slug) for job in plan_of(text).jobs] == [
        ("Unit tests (1)", "Unit-tests-1"),
        ("Unit tests (1) #2", "Unit-tests-1-2"),
        ("On 8 GPUs", "On-8-GPUs"),
    ]


AWKWARD = [
    "a-1",
    "a (1)",
    "a 1",
    "Big",
    "big",
    "result.json",
    "sitrep.json",
    "..",
    "../x",
    "日本",
    "中文",
    "8",
    "é",
]
AWKWARD += ["x" * 300, "x" * 301, "a-1", "a-1 #2", "-rf", "abcdefghijklmnopqrst-u"]


def test_awkward_names_get_safe_and_distinct_slugs_and_ids():
    text = "jobs:\n" + "".join(f"  k{n}: {{run: x, name: '{name}'}}\n" for n, name in enumerate(AWKWARD))
    jobs = plan_of(text).jobs + plan_of(text, request="request-2").jobs
    assert len({job.name for job in jobs}) == len({job.slug.lower() for job in jobs}) == len(AWKWARD)
    assert len({job.id for job in jobs}) == 2 * len(AWKWARD)
    assert jobs[0].slug == "a-1"
    for job in jobs:
        assert re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}", job.slug)
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,34}[a-z0-9]", job.id)
        assert len(job.name) <= 100


def test_a_left_out_target_is_the_only_one():
    assert assign_targets(plan_of(JOBS), ["dgx"]).jobs[0].target == "dgx"
    assert assign_targets(plan_of(with_job("run: x\ntarget: eks")), ["dgx", "eks"]).jobs[0].target == "eks"


@pytest.mark.parametrize(
    ("keys", "allowed", "cause"),
    [
        ("", ["eks", "dgx"], "needs a 'target'. Its choices of targets: dgx, eks."),
        ("", [], "No targets"),
        ("target: dxg", ["dgx"], "cannot use the target 'dxg'"),
    ],
)
def test_a_target_that_cannot_be_settled_is_refused(keys, allowed, cause):
    with pytest.raises(InputError, match=r"^ci/run.yml:2: ") as caught:
        assign_targets(plan_of(with_job(f"run: x\n{keys}")), allowed)
    assert cause in str(caught.value)
