"""Globs that exclude."""

import pytest

from runferry.model.common.globs import Globs, in_buckets, in_workspace
from tests.support.run_files import plan_of

PATHS = ["app", "lib/a.so", "lib/a.o", "lib/x/b.o", "lib/x/keep.o", "lib/x/tmp/c", "!odd"]


@pytest.mark.parametrize(
    ("globs", "taken"),
    [
        ('[app, "lib/**", "!lib/**/*.o"]', "app lib/a.so lib/x/tmp/c"),
        ('[lib, "!./lib/x/"]', "lib/a.so lib/a.o"),
        ('[lib, "!lib/*/tmp", "!**/*.o", "**/keep.o"]', "lib/a.so lib/x/keep.o"),
        ('["!app", app]', "app"),
        ('["./!odd"]', "!odd"),
    ],
)
def test_the_last_glob_that_matches_decides(globs, taken):
    [job] = plan_of(f"jobs: {{a: {{run: make, artifacts: {globs}}}}}").jobs
    assert list(filter(Globs(job.artifacts).matches, PATHS)) == taken.split()


def test_one_list_excludes_nothing_from_another():
    assert Globs(["*.xml"], ["**", "!*.xml"]).matches("report.xml")


def test_a_link_that_is_excluded_is_not_missed():
    globs = Globs(["out/**/*.xml", "out/venv/*.xml", "!out/venv"])
    assert (globs.may_match_under("out/venv"), globs.asks_for("out/venv")) == (False, False)
    assert (globs.may_match_under("out/other"), globs.asks_for("out")) == (True, True)


def test_in_s3_an_exclusion_holds_for_its_own_bucket():
    globs = ["s3://a/run", "s3://b/run", "!s3://a/run/*.ckpt", "out"]
    found = {
        address: (keys.matches("run/log"), keys.matches("run/1.ckpt")) for address, keys in in_buckets(globs)
    }
    assert (found, in_workspace(globs)) == (
        {"s3://a/run": (True, False), "s3://b/run": (True, True)},
        ["out"],
    )
