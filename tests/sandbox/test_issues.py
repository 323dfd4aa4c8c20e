import pytest


@pytest.mark.parametrize(
    ("query", "titles"),
    [
        ("", ["By Ada", "Open", "Merge feature"]),
        ("labels=NIGHTLY", ["Open"]),
        ("labels=nightly&state=all", ["Closed", "Open"]),
        ("labels=nightly,gpu&state=all", ["Closed"]),
        ("creator=runferry[bot]&state=all&direction=asc", ["Open", "Closed"]),
    ],
)
async def test_the_list_filters_and_includes_pull_requests(api, sandbox, query, titles):
    sandbox.open_pull()
    await api.app("POST ~/issues", {"title": "Open", "labels": ["nightly"]})
    closed = await api.app("POST ~/issues", {"title": "Closed", "labels": ["nightly", "gpu"]})
    await api.app(f"PATCH {closed.json()['url']}", {"state": "closed"})
    await api.call("POST ~/issues", {"title": "By Ada"}, token=sandbox.add_person("ada").token)
    assert [issue["title"] for issue in (await api.app(f"GET ~/issues?{query}")).json()] == titles


@pytest.mark.parametrize("fields", [{"title": "x" * 257}, {"body": "x" * 65_537}, {"labels": ["x" * 51]}])
async def test_an_issue_past_a_limit_is_refused(api, sandbox, fields):
    assert (await api.app("POST ~/issues", {"title": "Failed"} | fields)).status == 422
    assert sandbox.issues() == []


async def test_issues_can_be_turned_off(api, sandbox):
    sandbox.repo.has_issues = False
    assert (await api.app("POST ~/issues", {"title": "Failed"})).status == 410


async def test_comments_are_listed_oldest_first(api):
    url = (await api.app("POST ~/issues", {"title": "Failed"})).json()["comments_url"]
    for body in ("first", "second"):
        await api.app(f"POST {url}", {"body": body})
    assert [comment["body"] for comment in (await api.app(f"GET {url}")).json()] == ["first", "second"]
