"""Posting, verdicts, refusals and signals."""

import asyncio
import json
from asyncio import sleep

import pytest

from runferry.errors import InputError, UnavailableError
from runferry.model.protocol.sealing import PrivateKey, open_contents, open_secrets
from runferry.sandbox.faults import Fault
from runferry.sandbox.records import App
from runferry.sandbox.world import ApiCaller
from tests.support.forks import open_fork_pull
from tests.support.played import now, played
from tests.support.replies import a_job, noise

CREATE = "POST .*/deployments$"


@pytest.mark.parametrize(
    ("conclusion", "code"), [("success", 0), ("failure", 1), ("cancelled", 1), ("timed_out", 1)]
)
@played
async def test_the_verdict_is_the_exit_code(play, conclusion, code):
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await daemon.end(conclusion, tails={"a": (0, "hello\n")})
    assert await submit == code
    assert (client.result["request"], client.result["conclusion"]) == (daemon.id, conclusion)
    assert "a | hello" in client.view.lines
    assert not daemon.withdrawn


@played
async def test_a_bad_run_file_is_refused_before_anything_is_posted(play):
    client = play.client()
    (client.folder / "ci.yml").write_text("jobs:\n  a:\n    rnu: x\n")
    with pytest.raises(InputError, match=r"ci\.yml:3"):
        await client.submit()
    assert play.github.deployments() == []


@pytest.mark.parametrize(
    ("missing", "hint"),
    [
        ("id-token", "id-token: write"),
        ("deployments", "deployments: write"),
        ("checks", "checks: read.*fine-grained personal token cannot"),
    ],
)
@played
async def test_a_missing_permission_is_named(play, missing, hint):
    play.github.repo.private = True
    permissions = {"id-token": "write", "deployments": "write", "checks": "read"}
    del permissions[missing]
    submit = play.client(play.github.start_job(permissions=permissions).env).submit()
    daemon = await play.accept() if missing == "checks" else None
    with pytest.raises(InputError, match=hint):
        await submit
    assert daemon is None or daemon.withdrawn


FAULTS = {
    "made, and the connection dropped": Fault(disconnect=True, applied=True),
    "made, and answered with 502": Fault(502, applied=True),
    "not made, and answered with 502": Fault(502),
    "limited for longer than the request is valid": Fault(403, retry_after=900),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@played
async def test_a_create_that_goes_wrong_gives_one_request(play, fault):
    play.github.faults.add(fault, CREATE)
    play.github.options.list_lag_seconds = 2
    submit = play.client().submit()
    daemon = await play.accept()
    assert daemon.envelope.submission.accept_by > now() + 290
    await daemon.end()
    assert await submit == 0
    assert len(play.github.deployments()) == 1


@played
async def test_nothing_is_posted_again_while_it_cannot_look(play):
    play.github.faults.lose_reply(CREATE)
    play.github.faults.fail("GET .*/deployments$", times=None)
    with pytest.raises(UnavailableError, match="502"):
        await play.client().submit(accept_seconds=60)
    assert len(play.github.deployments()) == 1


@played
async def test_a_request_that_nobody_takes_is_withdrawn(play):
    client, start = play.client(), now()
    with pytest.raises(UnavailableError, match="no daemon took") as raised:
        await client.submit(accept_seconds=30)
    assert raised.value.exit_code == 3
    assert 30 <= now() - start < 35
    assert (await play.next_request()).withdrawn
    assert "withdrew request" in client.view.text
    assert client.result["conclusion"] == "failure"


@pytest.mark.parametrize("with_check", [False, True])
@played
async def test_a_refusal_gives_its_reason(play, with_check):
    submit = play.client().submit()
    daemon = await play.next_request()
    if with_check:
        output = {"title": "Refused", "summary": "```text\nOver max_nodes, in full\n```"}
        daemon.check = await daemon.create_check(conclusion="failure", output=output)
    await daemon.status("error", description="Over max_nodes")
    ending = ", in full$" if with_check else r" \(says .*\[bot\]\)$"
    with pytest.raises(InputError, match="refused: Over max_nodes" + ending):
        await submit
    assert daemon.withdrawn == (not with_check)  # any bot may have said it, and the daemon may yet run it


def token_of_another_app(github):
    app = App(77, "deployer", github.account("deployer[bot]", "Bot"), {})
    permissions = {"deployments": "write", "checks": "write"}
    caller = ApiCaller("workflow", app.bot, "deployer", permissions, app, None, frozenset({github.repo.id}))
    return github.issue_token("ghs_", caller)


@pytest.mark.parametrize("writer", ["a workflow", "another App", "the App, of another request"])
@played
async def test_a_success_from_anyone_else_does_not_count(play, writer):
    github = play.github
    submit = play.client(RUNFERRY_APP_ID=str(github.app_id)).submit(accept_seconds=20)
    tokens = {
        "a workflow": github.start_job(permissions={"deployments": "write", "checks": "write"}).token,
        "another App": token_of_another_app(github),
    }
    other = await play.next_request(tokens.get(writer))
    await other.accept(external_id=other.id if writer in tokens else "another-request")
    await other.end("success")
    with pytest.raises(UnavailableError, match="no daemon took"):
        await submit


@played
async def test_a_forks_job_passes_only_by_a_check_of_the_named_app(play):
    github = play.github
    submit = play.client().submit()
    daemon = await play.accept()
    await daemon.end("success")
    assert await submit == 0
    pull = open_fork_pull(github)
    ci_job, event = github.start_job(pull=pull), play.folder / "event.json"
    event.write_text(json.dumps(ci_job.event))
    env = ci_job.env | {"RUNFERRY_APP_ID": str(github.app_id), "GITHUB_EVENT_PATH": str(event)}

    daemon.fixed_token = token_of_another_app(github)
    await daemon.create_check(head_sha=pull.head_sha, conclusion="success")
    with pytest.raises(InputError, match="only after approval"):
        await play.client(env).submit()

    daemon.fixed_token = None
    await daemon.create_check(head_sha=pull.head_sha, conclusion="success")
    assert await play.client(env).submit() == 0


@pytest.mark.parametrize("writer", ["a person", "a deployment bot"])
@pytest.mark.parametrize("state", ["success", "error"])
@played
async def test_statuses_of_others_do_not_end_an_accepted_request(play, writer, state):
    github = play.github
    submit = play.client().submit()
    daemon = await play.accept()
    daemon.fixed_token = (
        github.add_person("ada").token if writer == "a person" else token_of_another_app(github)
    )
    await daemon.status(state)
    daemon.fixed_token = None
    await sleep(120)
    await daemon.end("failure")
    assert await submit == 1


@played
async def test_an_end_without_a_reply_is_runferrys_failure(play):
    submit = play.client().submit()
    daemon = await play.accept()
    await daemon.write("", "failure")
    with pytest.raises(UnavailableError, match="without a whole reply: The title"):
        await submit


@played
async def test_an_outage_and_a_lagging_check_are_waited_out(play):
    play.github.options.check_lag_seconds = 5
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await sleep(10)
    with play.github.faults.outage():
        await sleep(1200)
    await daemon.end()
    assert await submit == 0
    assert client.view.text.count("trying again") == 1


@played
async def test_a_thousand_jobs_arrive_through_further_pages(play):
    client = play.client()
    submit = client.submit()
    jobs = [a_job(noise(number, 80), "success") for number in range(1000)]
    await (await play.accept()).end(jobs=jobs)
    assert await submit == 0
    assert len(play.github.checks()) > 1
    assert [job["name"] for job in client.result["jobs"]] == [job.spec.name for job in jobs]


@pytest.mark.parametrize("confirmed", [True, False])
@played
async def test_a_signal_withdraws_at_once_and_keeps_what_is_known(play, confirmed):
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await daemon.show([a_job("a")], {"a": (0, "so far\n")})
    await sleep(5)
    client.around.signalled.set()
    signalled_at = now()
    await sleep(0.01)
    assert daemon.withdrawn
    if confirmed:
        await daemon.end("cancelled")
    assert await submit == 130
    assert now() - signalled_at < 7
    assert client.result["conclusion"] == "cancelled"
    assert client.result["jobs"][0]["conclusion"] == ("cancelled" if confirmed else None)
    assert (client.folder / "out/a/log.txt").read_text() == "so far\n"


IN_FLIGHT = {
    "it is made late": Fault(delay=3),
    "it is made, and never answered": Fault(delay=600, applied=True),
    "it is made, and the connection drops": Fault(delay=2, applied=True, disconnect=True),
}


@pytest.mark.parametrize("fault", IN_FLIGHT.values(), ids=IN_FLIGHT)
@played
async def test_a_signal_during_the_create_still_withdraws(play, fault):
    play.github.faults.add(fault, CREATE)
    client, start = play.client(), now()
    submit = client.submit()
    await sleep(1)
    client.around.signalled.set()
    assert await submit == 130
    assert now() - start < 7
    assert (await play.next_request()).withdrawn
    assert asyncio.all_tasks() == {asyncio.current_task()}


@played
async def test_a_signal_ends_it_in_time_while_github_hangs(play):
    client = play.client()
    submit = client.submit()
    await play.accept()
    await sleep(5)
    play.github.faults.delay(seconds=600, times=None)
    client.around.signalled.set()
    signalled_at = now()
    assert await submit == 130
    assert now() - signalled_at < 7
    assert "could not withdraw" in client.view.text


@pytest.mark.parametrize("elsewhere", [False, True])
@played
async def test_a_detached_request_can_be_waited_for(play, elsewhere):
    client = play.client()
    submit = client.submit(detach=True)
    daemon = await play.accept()
    assert await submit == 0
    assert daemon.envelope.submission.detach and not daemon.withdrawn
    assert client.result["conclusion"] is None
    assert f"request={daemon.id}\n" in (client.folder / "outputs").read_text()
    (key,) = client.folder.glob("cache/runferry/keys/*")
    assert key.stat().st_mode & 0o077 == 0
    assert PrivateKey.load(key).public == daemon.envelope.submission.reply_key

    await sleep(1000)
    waiter = play.client() if elsewhere else client
    await daemon.end("failure", link="https://storage.invalid/index" if elsewhere else None)
    assert await waiter.wait(daemon.id) == 1
    assert waiter.result["jobs"][0]["conclusion"] == "failure"
    assert ("open only where the request was submitted" in waiter.view.text) == elsewhere


@played
async def test_a_signal_to_wait_leaves_the_request_alone(play):
    client = play.client()
    submit = client.submit(detach=True)
    daemon = await play.accept()
    await submit
    wait = asyncio.create_task(client.wait(daemon.id))
    await sleep(5)
    client.around.signalled.set()
    assert await wait == 130
    assert not daemon.withdrawn


@played
async def test_waiting_for_an_unknown_request_is_bad_usage(play):
    with pytest.raises(InputError, match="is not among"):
        await play.client().wait("0123456789abcdef")


@played
async def test_secrets_are_sealed_to_the_daemon(play):
    key = PrivateKey.generate()
    submit = play.client().submit(secrets={"TOKEN": "hunter2"}, public_key=key.public)
    daemon = await play.accept()
    submission = daemon.envelope.submission
    assert "hunter2" not in submission.model_dump_json()
    opened = open_contents([key], submission, "sandbox/repo")
    assert open_secrets([key], opened, "sandbox/repo", play.github.repo.sha) == {"TOKEN": "hunter2"}
    await daemon.end()
    await submit


@played
async def test_a_workflow_run_names_what_triggered_it(play):
    job = play.github.start_job(triggered_by=(cause := play.github.start_job().run))
    (play.folder / "event.json").write_text(json.dumps(job.event))
    submit = play.client(job.env, GITHUB_EVENT_PATH=str(play.folder / "event.json")).submit(detach=True)
    assert (await play.accept()).envelope.submission.triggering_run_id == cause.id
    await submit


@played
async def test_a_renamed_repository_is_followed(play):
    client = play.client()
    submit = client.submit(detach=True)
    daemon = await play.accept()
    await submit
    await daemon.end()
    play.github.rename(play.github.repo, "new")
    assert await client.wait(daemon.id) == 0


@played
async def test_a_reply_secret_that_could_be_guessed_is_refused(play):
    with pytest.raises(InputError, match="32 random characters"):
        await play.client(RUNFERRY_REPLY_SECRET="hunter2").submit()
