import asyncio

import pytest

from runferry.sandbox.routes.checks import CheckChange, NewCheck, add_check, change_check
from runferry.sandbox.world import ApiCaller

SCRIPT = "document.title='ran'"
HOSTILE = f'<script>{SCRIPT}</script><img src=x onerror="{SCRIPT}"><a href="javascript:{SCRIPT}">x</a>'
ANNOTATION = {"path": "a<b>.py", "start_line": 7, "end_line": 7, "annotation_level": "failure"}


def as_app(sandbox):
    return ApiCaller("installation", sandbox.app.bot, "test", {}, sandbox.app)


def new_check(sandbox, name="test", **output):
    new = NewCheck(name=name, head_sha=sandbox.repo.sha, output={"title": "", "summary": ""} | output)
    return add_check(sandbox, as_app(sandbox), sandbox.repo, new)


async def browse(url, profile):
    """The page's DOM after its scripts have had five virtual seconds."""
    browser = await asyncio.create_subprocess_exec(
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={profile}"),
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *("--virtual-time-budget=5000", "--dump-dom", url),
        stdout=asyncio.subprocess.PIPE,
    )
    return (await browser.communicate())[0].decode()


@pytest.mark.parametrize(
    ("summary", "shown", "absent"),
    [
        ("| a |\n|--:|\n| 1 |", '<td style="text-align:right">1</td>', "|"),
        ("<details><summary>More</summary>\n\n**b**\n\n</details>", "<summary>More</summary>", "**"),
        ("```\n<b>log</b>\n```", "&lt;b&gt;log&lt;/b&gt;", "<b>"),
        ("before <!-- for machines -->", "before", "for machines"),
        ("[log](https://s3.example.org/x)", 'href="https://s3.example.org/x"', "[log]"),
        ("![chart](https://example.org/track.png)", 'alt="chart"', "track.png"),
        (HOSTILE, ">x</a>", "document.title"),
    ],
)
async def test_markdown_is_rendered_safely(api, sandbox, summary, shown, absent):
    check = new_check(sandbox, summary=summary)
    page = (await api.call(f"GET /sandbox/repo/runs/{check.id}")).body.decode()
    assert shown in page
    assert absent not in page


async def test_the_page_is_not_given_under_a_foreign_name(api):
    assert b"No checks yet" in (await api.call("GET /", Host="localhost:8000")).body
    assert (await api.call("GET /", Host="example.org:8000")).status == 404


@pytest.mark.tools
async def test_a_browser_sees_a_check_change_and_runs_none_of_its_text(github, tmp_path):
    check = new_check(github, name=HOSTILE, title="Waiting")
    notes = [ANNOTATION | {"title": HOSTILE, "message": HOSTILE}]
    output = {"title": f"1 test failed {HOSTILE}", "summary": HOSTILE, "text": HOSTILE, "annotations": notes}

    def fail_once_the_page_is_loaded(request, _response):
        if request.path == "/_page/page.js":
            change_check(github, as_app(github), check, CheckChange(conclusion="failure", output=output))

    github.observers.append(fail_once_the_page_is_loaded)
    dom = await browse(github.url, tmp_path)
    assert "1 test failed &lt;script&gt;" in dom
    assert "Check failure on line 7 in <code>a&lt;b&gt;.py</code>" in dom
    assert "Waiting" not in dom
    assert dom.count("<script") == 1
    assert "<title>Checks" in dom
