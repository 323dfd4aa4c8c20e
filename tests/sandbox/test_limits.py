import asyncio

import pytest


async def statuses(call, times):
    return [(await call()).status for _ in range(times)]


async def test_a_repositorys_workflows_share_1000_requests_an_hour(api, sandbox):
    tokens = [sandbox.start_job().token, sandbox.start_job().token]
    for number in range(1000):
        api.time += 1
        assert (await api.call("GET ~/deployments", token=tokens[number % 2])).status == 200
    refused = await api.call("GET ~/deployments", token=tokens[0])
    assert (refused.status, refused.headers["x-ratelimit-remaining"]) == (403, "0")
    assert (await api.call("GET /rate_limit", token=tokens[0])).json()["rate"]["used"] == 1000
    assert (await api.app("GET ~/deployments")).status == 200
    api.time = int(refused.headers["x-ratelimit-reset"])
    assert (await api.call("GET ~/deployments", token=tokens[0])).status == 200


async def test_a_304_is_free_of_quota_but_not_of_the_secondary_limit(api):
    etag = (await api.app("GET ~/deployments")).headers["etag"]
    api.time += 20
    assert await statuses(lambda: api.app("GET ~/deployments", If_None_Match=etag), 899) == [304] * 899
    refused = await api.app("GET ~/deployments", If_None_Match=etag)
    assert (refused.status, refused.headers["retry-after"]) == (403, "40")
    assert refused.headers["x-ratelimit-used"] == "1"
    api.time += 40
    assert (await api.app("GET ~/deployments")).status == 200


async def test_a_write_costs_five_points(api):
    url = (await api.check()).json()["url"]
    assert await statuses(lambda: api.app(f"PATCH {url}", {}), 180) == [200] * 179 + [403]


async def test_content_is_limited_by_the_minute_and_the_hour(api, sandbox):
    sandbox.observers.clear()  # validating 500 like replies would show nothing more
    made = []
    for _ in range(8):
        made.append((await statuses(api.check, 81)).count(201))
        api.time += 60
    assert made == [80] * 6 + [20, 0]


@pytest.mark.parametrize(
    ("options", "create", "update"),
    [({}, 403, 200), ({"checks_are_content": False}, 201, 200), ({"every_write_is_content": True}, 403, 403)],
)
async def test_what_counts_as_content_can_be_chosen(api, sandbox, options, create, update):
    url = (await api.check()).json()["url"]
    for name, value in (options | {"content_per_minute": 1}).items():
        setattr(sandbox.options, name, value)
    assert ((await api.check()).status, (await api.app(f"PATCH {url}", {})).status) == (create, update)


async def test_a_limit_can_come_as_429_without_retry_after(api, sandbox):
    options = sandbox.options
    options.limit_status, options.send_retry_after, options.rest_points_per_minute = 429, False, 0
    refused = await api.app("GET ~")
    assert (refused.status, "retry-after" in refused.headers) == (429, False)


async def test_cpu_time_is_limited(api, sandbox):
    sandbox.options.cpu_seconds_per_operation = 20
    assert await statuses(lambda: api.graphql("{rateLimit {used}}"), 4) == [200, 200, 200, 403]
    assert await statuses(lambda: api.app("GET ~"), 2) == [200, 403]


async def test_at_most_100_requests_run_at_once(api, sandbox):
    async def after_all_have_begun(work):
        await asyncio.sleep(0)
        return work()

    sandbox.offload = after_all_have_begun
    answers = await asyncio.gather(*(api.app("GET ~/contents") for _ in range(101)))
    assert sorted(answer.status for answer in answers) == [200] * 100 + [403]
