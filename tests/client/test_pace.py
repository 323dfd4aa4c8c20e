"""GITHUB_TOKEN's quota, on virtual time."""

import asyncio
import itertools
from asyncio import sleep

import pytest

from runferry.errors import InputError
from runferry.github.transport import CONTENT_NOTICE
from runferry.sandbox.http.wire import HttpResponse
from tests.support.played import now, played
from tests.support.replies import a_job


async def chatter(daemon, seconds, every):
    """Writes a numbered line again and again. Returns when each was written."""
    written = []
    for number in range(seconds // every):
        await sleep(every)
        await daemon.show([a_job("a")], {"a": (number, f"line {number}\n")})
        written.append(now())
    return written


@pytest.mark.slow
@played
async def test_ten_clients_of_chatty_jobs_use_under_half_the_quota_and_get_their_verdicts_promptly(play):
    job = play.github.start_job()
    clients = [play.client() for _ in range(10)]
    submits = [client.submit() for client in clients]
    daemons = [await play.accept() for _ in clients]
    await asyncio.gather(*(chatter(daemon, 3570, every=15) for daemon in daemons))
    for daemon in daemons:
        await daemon.end()
    ended_at = now()
    assert await asyncio.gather(*submits) == [0] * 10
    assert now() - ended_at <= 2
    assert 400 < play.github.limits.quota(job.caller).used < 500
    assert play.github.limits.refusals == 0
    for client in clients:  # none is starved
        times = [time for line, time in client.view.lines.items() if line.startswith("a | line")]
        assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 200


@pytest.mark.slow
@played
async def test_a_lone_client_shows_each_line_within_seconds(play):
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    written = await chatter(daemon, 1800, every=9)
    await sleep(3)
    await daemon.end()
    await submit
    assert max(client.view.lines[f"a | line {number}"] - time for number, time in enumerate(written)) <= 2


@played
async def test_a_client_at_the_limit_waits_for_the_next_hour(play):
    job = play.github.start_job()
    client = play.client(job.env)
    submit = client.submit()
    daemon = await play.accept()
    await sleep(5)
    play.github.limits.quota(job.caller).used = 1000
    await daemon.end()
    assert await submit == 0
    assert "rate limit; waiting 59m" in client.view.text
    assert play.github.limits.refusals == 1


@pytest.mark.slow
@played
async def test_too_many_clients_slow_down_until_github_stops_refusing_them(play):
    submits = [play.client().submit() for _ in range(25)]
    daemons = [await play.accept() for _ in submits]
    await sleep(120)
    refusals = play.github.limits.refusals
    await sleep(120)
    assert play.github.limits.refusals == refusals > 0
    for daemon in daemons:
        await daemon.end()
    assert await asyncio.gather(*submits) == [0] * 25


@played
async def test_a_client_finds_the_limits_notice_on_an_earlier_request(play):
    told, untold = play.client(), play.client()
    submits = [told.submit()]
    await (await play.next_request()).status("queued", description=CONTENT_NOTICE)
    await sleep(5)
    submits.append(untold.submit())

    errors = await asyncio.gather(*submits, return_exceptions=True)

    assert [CONTENT_NOTICE in str(error) for error in errors] == [True, True]
    assert f"waiting: {CONTENT_NOTICE}" in untold.view.text


@played
async def test_a_proxys_page_is_an_outage_and_neither_a_refusal_nor_a_withdrawal(play):
    async def login_page(method, url, headers, body):
        if "/deployments" in url:
            return HttpResponse(200, {"content-type": "text/html"}, b"<html>Please sign in</html>")
        return await handle(method, url, headers, body)

    handle, client = play.github.handle, play.client()
    play.github.handle = login_page
    submit = client.submit()
    await sleep(30)
    assert "Please sign in</html>'; trying again" in client.view.text
    play.github.handle = handle
    daemon = await play.accept()
    await sleep(5)

    play.github.handle = login_page
    client.around.signalled.set()

    assert (await submit, daemon.withdrawn) == (130, False)
    assert "could not withdraw" in client.view.text


@played
async def test_a_payload_that_github_finds_too_large_is_a_clear_error(play):
    play.github.options.payload_bytes = 1000

    with pytest.raises(InputError, match=r"could not be posted.*payload is too long"):
        await play.client().submit()
