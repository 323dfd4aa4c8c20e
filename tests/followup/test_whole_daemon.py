"""What follows a verdict, as a client and GitHub see it."""

import json
import urllib.request

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.registry


@pytest.fixture(autouse=True)
def granted(stack, images):
    stack.config["registries"] = {images.host: images.settings}
    stack.policy |= {"promote": [images.repository], "issues": True, "bisect": True}


def run_file(images, run, **top):
    variables = {"IMAGE": f"{images.repository}:nightly-2"}
    return json.dumps({"name": "ci", "vars": variables, "jobs": {"test": {"run": run}}, **top})


async def test_a_failed_promotion_is_a_red_check_and_a_failed_step(stack, images, tmp_path):
    digest = images.push("nightly-2")
    top = {"on-success": {"promote": {"image": "IMAGE", "tags": "verified"}}}
    client = stack.submit(run_file(images, f"until [ -e {tmp_path}/go ]; do sleep 0.05; done", **top))
    await (await stack.start()).event("request.admitted")
    images.delete(digest)
    (tmp_path / "go").touch()
    assert (await client.ended()).code == 1
    check = stack.check("runferry: ci")
    assert (check.conclusion, client.result["conclusion"]) == ("failure", "failure")
    assert check.title.startswith("The jobs passed, but promote failed: The registry no longer has")


async def test_a_detached_request_is_bisected_until_it_is_withdrawn(stack, images, tmp_path):
    images.tag(images.push("nightly-1"), "verified")
    broken = images.push("nightly-2")
    bisect = {"image": "IMAGE", "good": "verified", "tags": "nightly-*"}
    top = {"on-failure": {"issue": {"title": "Red"}, "bisect": bisect}}
    run = f'[ "${{IMAGE#*@}}" != {broken} ]; touch {tmp_path}/rerun; sleep 300'
    client = await stack.run(run_file(images, run, **top), "--detach")
    assert client.code == 0, client.output
    client.ci_job.end()
    assert (await stack.completed("runferry: ci")).conclusion == "failure"
    github = stack.github
    assert len(github.issues(github.repo)) == 1
    await until((tmp_path / "rerun").exists, "the rerun")

    [deployment] = github.deployments(github.repo)
    address = f"{github.api_url}/repos/{github.repo.full_name}/deployments/{deployment.id}/statuses"
    token = github.add_person("ada", "write", github.repo).token
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(address, b'{"state": "inactive"}', headers)).close()
    await stack.daemon.event("job.finished", conclusion="cancelled")
    assert (await stack.shown("runferry: ci", "Cancelled by ada")).conclusion == "failure"
