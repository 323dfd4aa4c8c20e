"""Storage that lags or fails never costs the verdict. The feed itself has tests of its own."""

from asyncio import sleep

import pytest

from runferry.client.following.feed import Lines
from runferry.errors import UnavailableError
from runferry.model.data.state import LogState
from tests.support.played import now, played
from tests.support.replies import a_job

LINK = "https://storage.invalid/index"


class Lagging:
    """Has the log 20 s after it was first asked."""

    def __init__(self, session):
        self.complete, self.alive, self.ready_at = False, True, now() + 20

    async def follow(self, link, must_wait):
        assert link == LINK
        if now() > self.ready_at and not self.complete:
            self.complete = True
            yield Lines("a", 0, ["1", "2", "3"])

    async def download(self, link, out):
        return ["fetched"]


class Unreachable(Lagging):
    async def follow(self, link, must_wait):
        yield await self.download(link, None)

    async def download(self, link, out):
        await sleep(15)
        raise UnavailableError("storage cannot be reached")


@pytest.mark.parametrize(
    ("feed", "lines", "note"),
    [
        (Lagging, ["1", "2", "3"], "fetched"),
        (Unreachable, ["[runferry: lines 1 to 2 skipped]", "3"], "could not be fetched"),
    ],
)
@played
async def test_the_log_is_as_whole_as_storage_allows(play, monkeypatch, feed, lines, note):
    monkeypatch.setattr("runferry.client.following.feed.Feed", feed)
    client = play.client()
    submit = client.submit()
    daemon = await play.accept()
    await daemon.end(jobs=[a_job("a", "success", log=LogState(lines=3))], tails={"a": (2, "3\n")}, link=LINK)
    assert await submit == 0
    assert [line[4:] for line in client.view.lines if line.startswith("a | ")] == lines
    assert note in client.view.text
    assert LINK not in client.view.text
