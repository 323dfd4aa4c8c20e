import pytest

ANNOTATION = {"path": "a.py", "start_line": 1, "end_line": 1, "annotation_level": "failure", "message": "No"}
CREATE = "mutation($a: CreateCheckRunInput!) {a: createCheckRun(input: $a) {checkRun {id databaseId}}}"


def output(**fields):
    return {"output": {"title": "Title", "summary": "Summary"} | fields}


async def update_many(api, ids, **fields):
    variables = {
        f"v{n}": {"repositoryId": f"R_{api.sandbox.repo.id}", "checkRunId": id} for n, id in enumerate(ids)
    }
    head = ", ".join(f"${name}: UpdateCheckRunInput!" for name in variables)
    body = " ".join(f"{name}: updateCheckRun(input: ${name}) {{checkRun {{id}}}}" for name in variables)
    return await api.graphql(f"mutation({head}) {{{body}}}", **{k: v | fields for k, v in variables.items()})


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        (output(text="x" * 65_535), 201),
        (output(text="x" * 65_536), 422),
        (output(summary="é" * 32_768), 422),
        (output(annotations=[ANNOTATION] * 50), 201),
        (output(annotations=[ANNOTATION] * 51), 422),
        (output(annotations=[ANNOTATION | {"end_line": 2, "start_column": 1}]), 422),
        ({"output": {"summary": "No title"}}, 422),
        ({"status": "completed"}, 422),
        ({"status": "waiting"}, 422),
        ({"conclusion": "stale"}, 422),
        ({"head_sha": "0" * 40}, 422),
        ({"started_at": "yesterday"}, 422),
        ({"external_id": 7}, 422),
    ],
)
async def test_a_check_is_taken_only_within_githubs_rules(api, sandbox, bad_requests, fields, status):
    assert (await api.check(**fields)).status == status
    assert len(sandbox.checks()) == (status == 201)


async def test_output_is_replaced_and_annotations_are_appended(api):
    url = (await api.check(**output(text="Old", annotations=[ANNOTATION]))).json()["url"]
    shown = (await api.app(f"PATCH {url}", output(annotations=[ANNOTATION]))).json()["output"]
    assert (shown["text"], shown["annotations_count"]) == (None, 2)
    assert len((await api.app(f"GET {url}/annotations")).json()) == 2


async def test_a_completed_check_does_not_reopen(api):
    url = (await api.check(conclusion="failure")).json()["url"]
    check = (await api.app(f"PATCH {url}", {"status": "in_progress"})).json()
    assert (check["status"], check["conclusion"]) == ("completed", "failure")


async def test_a_check_left_open_goes_stale(api):
    url = (await api.check()).json()["url"]
    api.time += 14 * 24 * 3600 + 1
    await api.sign_in()
    assert (await api.app(f"GET {url}")).json()["conclusion"] == "stale"


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("", ["forged", "other", "second"]),
        ("filter=all", ["forged", "other", "second", "first"]),
        ("check_name=test&app_id=4242", ["second"]),
        ("filter=all&status=completed", ["first"]),
    ],
)
async def test_create_is_not_idempotent_and_the_list_filters(api, sandbox, query, found):
    await api.check(external_id="first", conclusion="success")
    await api.check(external_id="second")
    await api.check(external_id="other", name="lint")
    forged = {"name": "test", "head_sha": sandbox.repo.sha, "external_id": "forged"}
    await api.call(
        "POST ~/check-runs", forged, token=sandbox.start_job(permissions={"checks": "write"}).token
    )
    listed = (await api.app(f"GET ~/commits/main/check-runs?{query}")).json()
    assert [check["external_id"] for check in listed["check_runs"]] == found


async def test_a_workflow_writes_as_actions_and_cannot_touch_the_apps_check(api, sandbox):
    token = sandbox.start_job(permissions={"checks": "write"}).token
    own = await api.call("POST ~/check-runs", {"name": "own", "head_sha": sandbox.repo.sha}, token=token)
    assert own.json()["app"]["slug"] == "github-actions"
    url = (await api.check()).json()["url"]
    assert (await api.call(f"PATCH {url}", {"conclusion": "success"}, token=token)).status == 403


async def test_a_new_check_can_lag(api, sandbox):
    sandbox.options.check_lag_seconds = 1
    sandbox.options.list_lag_seconds = 2
    url = (await api.check()).json()["url"]
    seen = []
    for _ in range(3):
        listed = (await api.app("GET ~/commits/main/check-runs")).json()
        seen.append(((await api.app(f"PATCH {url}", {})).status, listed["total_count"]))
        api.time += 1
    assert seen == [(404, 0), (200, 0), (200, 1)]


async def test_graphql_creates_what_rest_reads(api, sandbox):
    note = {
        "path": "a.py",
        "location": {"startLine": 3, "endLine": 4},
        "annotationLevel": "WARNING",
        "message": "Hm",
    }
    new = {"repositoryId": f"R_{sandbox.repo.id}", "headSha": sandbox.repo.sha, "name": "test"}
    made = await api.graphql(CREATE, a=new | {"conclusion": "TIMED_OUT"} | output(annotations=[note]))
    node = made.json()["data"]["a"]["checkRun"]
    check = (await api.app(f"GET ~/check-runs/{node['databaseId']}")).json()
    assert (check["node_id"], check["conclusion"]) == (node["id"], "timed_out")
    assert check["html_url"].endswith(f"/runs/{check['id']}")
    assert sandbox.checks()[0].annotations[0]["end_line"] == 4


async def test_each_alias_fails_on_its_own(api, sandbox):
    known = (await api.check()).json()["node_id"]
    answer = (await update_many(api, ["CR_1", known], status="IN_PROGRESS")).json()
    assert answer["data"] == {"v0": None, "v1": {"checkRun": {"id": known}}}
    assert [(error["type"], error["path"]) for error in answer["errors"]] == [("NOT_FOUND", ["v0"])]
    assert sandbox.checks()[0].status == "in_progress"


async def test_graphql_has_the_same_size_limit(api):
    answer = await update_many(api, [(await api.check()).json()["node_id"]], **output(text="x" * 65_536))
    assert answer.json()["errors"][0]["type"] == "UNPROCESSABLE"


async def test_a_large_batch_is_written_and_answered_with_502(api, sandbox):
    assert (await update_many(api, [(await api.check()).json()["node_id"]] * 40)).status == 502
    assert sandbox.checks()[0].writes == 41


async def test_nodes_reads_up_to_100_for_one_point(api):
    known = (await api.check()).json()["node_id"]
    query = "query($ids: [ID!]!) {nodes(ids: $ids) {... on CheckRun {name}}}"
    answer = await api.graphql(query, ids=[known] * 99 + ["CR_1"])
    assert answer.json()["data"]["nodes"] == [{"name": "test"}] * 99 + [None]
    assert answer.headers["x-ratelimit-used"] == "1"
    assert "data" not in (await api.graphql(query, ids=[known] * 101)).json()


async def test_graphql_reports_the_quota_and_content_limit_inside_a_200(api, sandbox):
    sandbox.options.content_per_minute = 0
    sandbox.options.requests_per_hour = 1
    new = {"repositoryId": f"R_{sandbox.repo.id}", "headSha": sandbox.repo.sha, "name": "test"}
    first, second = [await api.graphql(CREATE, a=new) for _ in range(2)]
    assert (first.status, first.json()["errors"][0]["message"]) == (200, "was submitted too quickly")
    assert (second.status, second.json()["errors"][0]["type"]) == (200, "RATE_LIMITED")
