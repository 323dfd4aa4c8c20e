import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runferry.followup.bisect.reruns import compare_sources, inspection
from runferry.followup.bisect.search import Finding, ImageTrial, next_move, runs
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin, Repository
from runferry.model.runfile.files import draft_submission
from runferry.trust.planning import plan_checked
from runferry.trust.secrets import SecretSource


def search(count, result_of, max_runs=10):
    trials = []
    while not isinstance(move := next_move(count, trials, max_runs), Finding):
        trials.append(ImageTrial(image=move, result=result_of(move, len(trials))))
    return move, trials


def planted(fault, **special):
    return lambda image, _: next(
        (result for result, images in special.items() if image in images), "bad" if image >= fault else "good"
    )


@pytest.mark.parametrize("count", [2, 3, 16, 17])
def test_any_fault_among_sixteen_images_is_found_and_confirmed_in_six_runs(count):
    for fault in range(1, count):
        finding, trials = search(count, planted(fault))
        assert finding == Finding(kind="culprit", good=fault - 1, bad=fault, confirmed=True)
        assert trials[0].image == 0
        assert runs(trials) <= 6


SITUATIONS = {
    "the verified image fails too": (planted(0), 10, Finding(kind="not_the_image")),
    "the cluster cannot run the verified image": (planted(9, skipped={0}), 10, Finding(kind="unknown")),
    "the failure does not come back": (planted(99), 10, Finding(kind="conflict", bad=15)),
    "the cluster breaks on the way": (
        lambda _, run: "bad" if run else "good",
        10,
        Finding(kind="conflict", bad=0),
    ),
    "one run fails by chance": (
        lambda _, run: "bad" if run == 1 else "good",
        10,
        Finding(kind="conflict", bad=7),
    ),
    "a cluster's fault far from the culprit": (
        planted(12, skipped={7}),
        10,
        Finding(kind="culprit", good=11, bad=12, confirmed=True),
    ),
    "a missing tag beside the culprit": (planted(9, missing={8}), 10, Finding(kind="range", good=7, bad=9)),
    "the budget runs out": (planted(9), 2, Finding(kind="range", good=7, bad=15)),
    "no run is left to confirm": (planted(9), 5, Finding(kind="culprit", good=8, bad=9)),
}


@pytest.mark.parametrize(("result_of", "max_runs", "finding"), SITUATIONS.values(), ids=SITUATIONS)
def test_it_claims_no_more_than_the_runs_show(result_of, max_runs, finding):
    assert search(16, result_of, max_runs)[0] == finding


@settings(max_examples=100, deadline=None, database=None)
@given(st.integers(2, 40), st.integers(1, 12), st.randoms(use_true_random=True))
def test_whatever_the_cluster_does_the_fault_is_in_the_range_and_the_budget_holds(count, budget, random):
    fault = random.randrange(1, count)
    finding, trials = search(
        count, lambda *at: random.choice(["skipped", "missing", *[planted(fault)(*at)] * 3]), budget
    )
    assert runs(trials) <= budget
    assert finding.kind == "unknown" or finding.good < fault <= finding.bad


@pytest.mark.parametrize(
    ("remote", "home"),
    [
        ("https://github.com/google/paxml.git", "https://github.com/google/paxml"),
        ("git@github.com:google/paxml.git", "https://github.com/google/paxml"),
        ("ssh://git.example.org/ml/team/pax/", "https://git.example.org/ml/team/pax"),
        ("/srv/git/paxml", None),
        ("https://example.org/a)[b](c", None),
        ("", None),
    ],
)
def test_a_compare_link_needs_a_remote_on_the_web(remote, home):
    old, new = "a" * 40, "b" * 40
    logs = (f"banner\nrunferry-source 0  \nrunferry-source 1 {sha} {remote}\n" for sha in (old, new))
    unread, source = compare_sources(["/opt/none", "/opt/pax"], *logs)
    assert (unread.good, unread.bad, source.good, source.bad) == (None, None, old, new)
    assert source.compare_url == (home and f"{home}/compare/{old}...{new}")


def inspect_after(folder, failed_job, script="", **policy):
    """Admit a job, then the one that reads its sources. Returns the second, and the registries of its logins."""
    (folder / "password").write_text("hunter2")
    config = Config(
        state_dir=folder,
        github={"app_id": 1, "private_key_file": "app.pem"},
        targets={"dgx": {"kind": "slurm", "workspace": "/ci"}},
        secrets={"PASSWORD": {"file": folder / "password"}},
        repos={"a/b": {"targets": ["dgx"], "secrets": ["PASSWORD"], **policy}},
    )
    repository = Repository(id=1, name="a/b", installation=1)
    origin = Origin(repository=repository, sha="1", head_sha="1", ref="r", event="push", actor="a")

    def admit(job):
        files = {"ci.yml": json.dumps({"jobs": {"a": job}}), "job.sub": f"#!/bin/bash\n{script}\n"}
        submission = draft_submission("ci.yml", files, {}, ())
        [job] = plan_checked(config, submission, origin).jobs
        logins = SecretSource(config, submission, origin).logins(job.spec, job.demand.images)
        return job, [login.registry for login in logins]

    return admit(inspection(admit(failed_job)[0], "docker.io/acme/pax:nightly-1", ["/opt/pax"]))


def test_sources_are_read_in_the_place_that_the_script_named(tmp_path):
    script = "#SBATCH --partition=batch --account=ml --qos=high"
    allowed = {"partitions": ["batch"], "accounts": ["ml"], "qos": ["high"]}
    job, _ = inspect_after(tmp_path, {"script": "job.sub"}, script, **allowed)
    assert (job.demand.partitions, job.demand.accounts, job.demand.qos) == (("batch",), ("ml",), ("high",))


@pytest.mark.parametrize(
    ("named", "script"), [({"registry": "nvcr.io"}, ""), ({}, "#SBATCH --container-image=nvcr.io/acme/tools")]
)
def test_reading_the_sources_sends_a_password_only_to_its_own_registry(tmp_path, named, script):
    credentials = {"username": "ci", "password-secret": "PASSWORD", **named}
    _, registries = inspect_after(tmp_path, {"script": "job.sub", "credentials": credentials}, script)
    assert registries == ["nvcr.io"]
