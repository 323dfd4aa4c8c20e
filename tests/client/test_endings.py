"""Requests that end in unusual ways: no false success, no lost cancel, no endless wait."""

from asyncio import sleep

import pytest

from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.model.protocol.payload import TASK, write_body, write_payload
from runferry.model.protocol.reply import encode_reply
from runferry.sandbox.faults import Fault
from tests.support.played import Daemon, now, played
from tests.support.replies import a_job, a_request


async def posted_twice(play):
    """The answer to the first create is lost, and the list lags for longer than the client looks."""
    play.github.faults.add(Fault(502, applied=True), "POST .*/deployments$")
    play.github.options.list_lag_seconds = 5
    client = play.client()
    submit = client.submit()
    twins = [await play.next_request(), await play.next_request()]
    await sleep(5)
    return client, submit, twins


@pytest.mark.parametrize("taken", [0, 1])
@played
async def test_of_twins_the_one_that_the_daemon_took_is_followed(play, taken):
    _, submit, twins = await posted_twice(play)
    await twins[taken].accept()
    await twins[1 - taken].status("error", description="It repeats a request")
    await sleep(10)
    await twins[taken].end()
    assert await submit == 0
    assert await play.client().wait(twins[0].id) == 0


@played
async def test_a_signal_withdraws_both_twins(play):
    client, submit, twins = await posted_twice(play)
    client.around.signalled.set()
    assert await submit == 130
    assert [twin.withdrawn for twin in twins] == [True, True]


@pytest.mark.parametrize("other", ["run file", "commit"])
@played
async def test_a_request_that_only_borrows_the_id_is_no_twin(play, other):
    client = play.client()
    submit = client.submit()
    refused = await play.next_request()
    files = {"files": {"ci.yml": "jobs: {a: {run: 'true'}}"}} if other == "run file" else {}
    deployment = {"task": TASK, "environment": "runferry", "auto_merge": False, "required_contexts": []}
    deployment["ref"] = play.github.repo.commit() if other == "commit" else refused.deployment.sha
    deployment["payload"] = write_payload(write_body(refused.envelope.submission.model_copy(update=files)))
    await play.call(client.around.env["GITHUB_TOKEN"], "POST", "/repos/sandbox/repo/deployments", deployment)
    await (await play.accept()).end()
    await refused.status("error", description="Over max_nodes")
    with pytest.raises(InputError, match="Over max_nodes"):
        await submit


@played
async def test_a_withdrawal_before_admission_ends_the_wait_at_once(play):
    client, start = play.client(), now()
    submit = client.submit()
    daemon = await play.next_request(play.github.add_person("ada").token)
    await daemon.status("inactive")
    with pytest.raises(RunferryError, match="withdrawn by ada") as raised:
        await submit
    assert (raised.value.exit_code, client.result["conclusion"]) == (1, "cancelled")
    assert now() - start < 5


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize(("in_reply", "of_check"), [("success", "failure"), ("failure", "success")])
@played
async def test_success_needs_both_the_check_and_its_reply(play, in_reply, of_check, interrupted):
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await sleep(5)
    request = a_request([a_job("a", in_reply)], in_reply, daemon.envelope.submission)
    if interrupted:
        client.around.signalled.set()
    await daemon.write(encode_reply(request, {}, 200)[0], of_check)
    assert await submit == (130 if interrupted else 1)
    assert client.result["conclusion"] == "failure"


@played
async def test_a_fault_in_the_client_still_withdraws(play):
    def full_disk(*_):
        raise OSError("No space left on device")

    client = play.client()
    client.view.log = full_disk
    submit = client.submit()
    daemon = await play.accept()
    await daemon.show([a_job("a")], {"a": (0, "hello\n")})
    with pytest.raises(OSError, match="No space"):
        await submit
    assert daemon.withdrawn


@played
async def test_a_passing_401_does_not_cancel_and_an_expired_token_is_named(play):
    job = play.github.start_job()
    submit = play.client(job.env).submit()
    daemon = await play.accept()
    await sleep(5)
    play.github.faults.fail("GET", status=401, times=2)
    await sleep(60)
    assert not submit.done() and not daemon.withdrawn
    job.end()
    with pytest.raises(UnavailableError, match="token has expired"):
        await submit


@played
async def test_a_check_that_stays_missing_is_not_waited_for(play):
    submit = play.client().submit()
    await play.accept()
    await sleep(5)
    play.github.faults.fail("GET", status=404, times=None)
    await sleep(700)
    assert submit.done()
    with pytest.raises(UnavailableError, match="no longer shows"):
        await submit


@played
async def test_a_silent_daemon_is_mentioned_and_waited_for(play):
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await sleep(2000)
    assert client.view.text.count("no news") == 1
    await daemon.end()
    assert await submit == 0


@played
async def test_of_two_daemons_the_one_that_keeps_the_request_gives_the_verdict(play):
    submit = play.client().submit()
    loser = await play.accept()
    await sleep(10)
    winner = Daemon(play, loser.deployment, None)
    await winner.accept()
    aside = {"name": "(duplicate) runferry: ci", "conclusion": "neutral"}
    await loser.call("PATCH", f"/check-runs/{loser.check['id']}", aside)
    await sleep(10)
    await winner.end()
    assert await submit == 0
    assert await play.client().wait(winner.id) == 0
