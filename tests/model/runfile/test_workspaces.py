"""`workspace`: which job each one continues, and what is refused."""

import pytest

from runferry.model.common.globs import Globs, may_overlap
from tests.support.run_files import plan_of, refusal

PIPELINE = """
    defaults: {target: other, checkout: {lfs: true}}
    jobs:
      fetch: {target: [dgx, spare], run: a}
      build:
        workspace: fetch
        matrix: {compiler: [gcc, nvhpc], include: [{compiler: gcc, wanted: "${{ vars.GCC }}"}]}
        if: matrix.wanted
        run: a
      test:
        workspace: build
        matrix: {shard: [1, 2], compiler: [gcc, nvhpc]}
        tests: ${{ matrix.compiler }}/report-${{ matrix.shard }}.xml
        run: a
"""


def test_each_job_continues_the_one_whose_values_agree_and_runs_where_that_does():
    jobs = plan_of(PIPELINE, vars={"GCC": "true"}).jobs
    assert [job.continues for job in jobs] == [None, "fetch", "fetch", *["build (gcc)", "build (nvhpc)"] * 2]
    assert [job.gives_workspace for job in jobs] == [True] * 3 + [False] * 4
    assert {(job.targets, job.checkout) for job in jobs[1:]} == {(("dgx", "spare"), None)}
    assert jobs[-1].needs == ("build",)


@pytest.mark.parametrize(("limit", "is_shared"), [(2, True), (1, False)])
def test_only_jobs_that_may_run_at_the_same_time_share_their_folder(limit, is_shared):
    shards = f"{{workspace: a, run: x, matrix: {{n: [1, 2]}}, max-parallel: {limit}}}"
    jobs = plan_of(f"jobs: {{a: {{run: x}}, b: {shards}, c: {{workspace: a, needs: b, run: x}}}}").jobs
    assert [job.shares_folder for job in jobs] == [False, is_shared, is_shared, False]


def test_if_and_only_follow_the_pairs():
    assert [job.name for job in plan_of(PIPELINE, vars={"GCC": "false"}).jobs if job.left_out] == [
        *("build (gcc)", "test (1, gcc)", "test (2, gcc)")
    ]
    chosen = plan_of(PIPELINE, vars={"GCC": "true"}, only=["test-2-nvhpc"]).jobs
    assert [job.name for job in chosen] == ["fetch", "build (nvhpc)", "test (2, nvhpc)"]


def _file(test, build="", more=""):
    return f"jobs:\n  build: {{run: a, {build}}}\n  test: {{run: a, workspace: build, {test}}}\n  {more}"


SHARDS = "matrix: {n: [1, 2]}, "
REFUSED = [
    (_file("", SHARDS), "ci/run.yml:3: the job 'test' needs exactly one job of 'build'"),
    (_file("matrix: {n: [3]}", SHARDS), "agree with its own, but none does"),
    (_file("target: b", "target: a"), "so it must run where that does, on a"),
    (_file("allocation: x", "target: [a, b]") + "\nallocations: {x: {}}", "on a or b"),
    (_file("checkout: false"), "'checkout' has no effect beside 'workspace'"),
    (_file("download: build", "artifacts: a"), "'download' has no effect beside 'workspace'"),
    (_file("", "workspace: test"), "forms a cycle"),
    (_file("").replace("build, ", "biuld, "), "'workspace' names 'biuld', which is no job. Did you mean"),
    (_file("", more="c: {run: a, workspace: [build, test]}"), "takes the key of one job"),
    (_file("").replace("run: a", "manifest: m.yml", 1), "but a manifest has none"),
    (_file("", more="c: {manifest: m.yml, workspace: build}"), "'workspace' has no effect on a manifest"),
    (_file(SHARDS + "tests: report.xml"), "'test (1)' and 'test (2)' may run in one workspace at the same time"),
    (_file(SHARDS + "tests: {log: true}, logs: pytest.log"), "both could take a file under 'pytest.log'"),
    (_file("tests: out/a.xml", more="c: {run: a, workspace: build, artifacts: out}"), "both could take"),
    (_file("tests: '*.xml'", more="c: {run: a, workspace: build}\n  d: {run: a, workspace: c, tests: d.xml}"), "'d'"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "why"), REFUSED)
def test_what_cannot_share_a_folder_is_refused(text, why):
    assert why in refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        _file("tests: a.xml", "tests: a.xml", "c: {run: a, workspace: build, needs: test, tests: a.xml}"),
        _file(SHARDS + "tests: a.xml, max-parallel: 1"),
        _file(SHARDS + "tests: a.xml, lock: one"),
        _file(SHARDS + "tests: a.xml", SHARDS),
        _file(f"matrix: {{n: {list(range(300))}}}, artifacts: '**/${{{{ matrix.n }}}}/*.log'"),
    ],
)
def test_jobs_that_never_meet_may_name_the_same_files(text):
    assert plan_of(text).jobs[-1].continues


@pytest.mark.parametrize(
    ("one", "other", "overlaps"),
    [
        ("r-1.xml", "r-10.xml", False),
        ("r-1*.xml", "r-10*.xml", True),
        ("a*", "*b", True),
        ("*.xml", "*.json", False),
        ("*.xml", "out/*.xml", False),
        ("**/*.xml", "out/a/r.xml", True),
        ("**/r.xml", "r.xml", True),
        ("r-1.xml", "**/log-2.txt", False),
        ("out", "**/log.txt", True),
        ("out.gcc", "out.gcc/*.xml", True),
        ("out/*/1/*.xml", "out/*/2/*.xml", False),
        ("out/1/**", "out/2/**", False),
        ("r[12].xml", "r2.xml", True),
    ],
)
def test_whether_two_globs_can_match_one_file(one, other, overlaps):
    for first, second in ((one, other), (other, one)):
        pairs = [(a, b) for a in Globs([first]).patterns for b in Globs([second]).patterns]
        assert any(may_overlap(*pair) for pair in pairs) == overlaps
