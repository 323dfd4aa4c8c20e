"""Values that are secret without being a secret's present value, and files that masking changes."""

import json
import re
from pathlib import Path

import pytest

from runferry.daemon.core.maskers import MAX_ADDED_VALUES
from tests.support.stack import stop
from tests.trust.test_leaks import files_in

pytestmark = pytest.mark.slow


def grant(stack, value):
    (stack.folder / "token").write_text(value)
    stack.config["secrets"] = {"TOKEN": {"file": "token"}}
    stack.policy["secrets"] = ["TOKEN"]


async def test_add_mask_holds_over_a_crash_in_the_middle_of_its_line_and_for_later_jobs(stack, tmp_path):
    stack.use(local={"kind": "local", "workspace": str(tmp_path / "workspace")})
    login = f"""
        token=tok-$((123456788 + 1)) last=end-$((987654320 + 1))
        printf 'begun\\n::add-mask::%s' "${{token%789}}"
        until [ -e {tmp_path}/go ]; do sleep 0.1; done
        echo 789; echo "using $token"; echo $token $last >"$RUNFERRY_SHARED/tokens"
        printf ::add-mask::$last
    """
    jobs = {"login": {"run": login}, "later": {"needs": "login", "run": 'cat "$RUNFERRY_SHARED/tokens"'}}
    client = stack.submit(json.dumps({"name": "ci", "jobs": jobs}))
    await stack.start()
    await stack.shown("runferry / ci / login", "begun")
    await stack.crash()
    (tmp_path / "go").touch()
    await client.ended()

    assert client.log("login").splitlines() == ["begun", "::add-mask::***", "using ***", "::add-mask::***"]
    assert client.log("later") == "*** ***\n"
    stored = [each for each in files_in(stack.state_dir) if isinstance(each, bytes)]
    assert not any(b"tok-123456" in each or b"end-987654" in each for each in stored)


async def test_add_mask_holds_in_the_reruns_that_continue_in_its_jobs_folder(stack):
    login = "token=tok-$((123456788 + 1)); echo ::add-mask::$token; echo $token >.netrc"
    jobs = {"login": {"run": login}, "later": {"workspace": "login", "run": "cat .netrc; false"}}
    run_file = json.dumps({"rerun": "failed", "jobs": jobs})
    client = await stack.run(run_file)
    for _ in range(2):
        client = await stack.run(run_file, job=client.ci_job.run.rerun())
        assert (client.jobs["login"]["attempts"], client.log("later").split()[0]) == (0, "***")


async def test_values_past_the_limit_are_hidden_in_their_own_line_and_the_log_says_so(stack):
    run = f"seq -f ::add-mask::value-%g- {MAX_ADDED_VALUES + 1}"
    log = (await stack.run(json.dumps({"jobs": {"a": {"run": run}}}))).log("a")
    assert ("value-" in log, "hidden only in its own line" in log) == (False, True)


async def test_an_old_value_in_the_cache_stays_masked_after_a_restart(stack):
    grant(stack, "the-old-value")
    await stack.run(
        json.dumps({"jobs": {"a": {"run": 'echo $TOKEN >"$RUNFERRY_CACHE/t"', "secrets": "TOKEN"}}})
    )
    await stop(stack.daemon)
    grant(stack, "the-new-value")
    await stack.start()

    client = await stack.run(json.dumps({"jobs": {"a": {"run": 'echo found $(cat "$RUNFERRY_CACHE/t")'}}}))
    assert client.log("a") == "found ***\n"


async def test_a_file_that_masking_changed_is_named_and_not_published_and_artifacts_are_kept(stack, tmp_path):
    grant(stack, "the-value")
    stack.config["destinations"] = {"web": {"path": str(tmp_path / "web")}}
    stack.policy["publish"] = ["web"]
    job = {"run": "echo $TOKEN >leaky.txt; echo fine >plain.txt", "secrets": "TOKEN", "artifacts": "*.txt"}
    publish = {"files": "*.txt", "to": "web", "folder": "f"}
    client = await stack.run(json.dumps({"name": "ci", "publish": publish, "jobs": {"a": job}}))

    assert client.code == 1
    assert [path.name for path in (tmp_path / "web").rglob("*.txt")] == ["plain.txt"]
    summary = (await stack.completed("runferry / ci / a")).summary.replace("\\", "")
    assert "artifacts: 'leaky.txt' held a secret" in summary
    folder = Path(re.search(r"artifacts are in (\S+) .* until \d{4}-\d\d-\d\d", summary)[1])
    assert (folder / "plain.txt").read_text() == "fine\n"
