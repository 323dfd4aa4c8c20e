"""The run file of docs/guides/build-once-test-many.md, run as it stands."""

import re

import pytest

from tests.support.lab import ROOT

[RUN_FILE] = re.findall(
    r"```yaml\n(.*?)```", (ROOT / "docs/guides/build-once-test-many.md").read_text(), re.DOTALL
)
BUILD = """\
#!/bin/sh
mkdir -p "$CCACHE_DIR" lib && echo build >>"$CCACHE_DIR/builds" && cp "$CCACHE_DIR/builds" lib/builds
: >lib/app.o && cp ci/app.sh app && chmod +x app
"""
APP = """\
#!/bin/sh
[ "$1" != --version ] || exec echo 1.2
echo "$*" lib/* $(cat lib/builds)
[ "$2 $GITHUB_RUN_ATTEMPT" != "io 1" ]
"""


@pytest.mark.slow
async def test_a_rerun_tests_the_earlier_build_and_the_next_request_finds_the_cache(stack):
    stack.commit({"ci/build.sh": BUILD, "ci/app.sh": APP})
    first = await stack.run(RUN_FILE)
    assert [job["conclusion"] for job in first.result["jobs"]] == ["success"] * 3 + ["failure"], first.output

    second = await stack.run(RUN_FILE, job=first.ci_job.run.rerun())
    assert (second.code, [job["attempts"] for job in second.result["jobs"]]) == (0, [0, 0, 0, 1])
    assert second.log("test-io") == "--test io --expect-version 1.2 lib/builds build\n"
    assert second.result["outputs"] == {"build": {"version": "1.2"}}

    third = await stack.run(RUN_FILE, "--only", "test-unit")
    assert third.log("test-unit") == "--test unit --expect-version 1.2 lib/builds build build\n"
