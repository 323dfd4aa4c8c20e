"""What the client shows never contradicts the order of events, and has colour where that can be seen."""

from io import StringIO

import pytest
from rich.console import Console

from runferry.client.following.relay import Relay
from runferry.client.output.actions_view import ActionsView
from runferry.client.output.live_view import LiveView
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View, verdict
from runferry.model.protocol.reply import JobReport, Reply, Tail, decode_reply, encode_reply
from tests.support.replies import a_job, a_request

RED = "\x1b[31mred\x1b[0m\n#\x1b[0m#[error]x\n"


def job(name, conclusion=None, **fields):
    phase = "done" if conclusion else "running"
    return JobReport(name=name, slug=name, key=name, phase=phase, conclusion=conclusion, **fields)


def test_a_dependent_waits_for_the_long_log_of_the_job_that_it_needs(capsys):
    relay = Relay(View(), None)
    relay.from_storage = True
    jobs = [
        job("c", needs=["b"]),
        job("b", "success", needs=["a"], log_lines=1),
        job("a", "success", log_lines=2),
    ]
    relay.take_reply(Reply(request="r", jobs=jobs, tails={"a": Tail(1, "a2\n"), "b": Tail(0, "b1\n")}))
    assert [relay.must_wait(slug) for slug in "abc"] == [False, True, True]
    relay.take_lines("a", 0, ["a1"])
    relay.catch_up()
    assert capsys.readouterr().out.splitlines() == [
        *("a | a1", "a | a2", "runferry: a: success"),
        *("b | b1", "runferry: b: success", "runferry: c: running"),
    ]


def test_nothing_waits_for_an_end_that_will_never_be_heard_of(capsys):
    relay = Relay(View(), None)
    relay.take_reply(Reply(request="r", jobs=[job("a"), job("b", "cancelled", needs=["a"])]))
    assert "cancelled" not in capsys.readouterr().out
    relay.no_more_replies()
    assert "b: cancelled" in capsys.readouterr().out


def test_an_unfinished_line_is_shown_once_it_stalls_and_at_most_once_a_minute(capsys):
    now = 0
    relay = Relay(View(), None, lambda: now)
    for now in range(100):
        text = f"{now}%" if now < 10 else "test_slow " if now < 20 else "test_hang "
        relay.take_reply(Reply(request="r", jobs=[job("a")], tails={"a": Tail(0, text)}))
        if now == 70:
            assert capsys.readouterr().out.splitlines()[1:] == ["runferry: a: still at: test_slow"]
    assert capsys.readouterr().out == "runferry: a: still at: test_hang\n"


@pytest.mark.parametrize("place", ["pipe", "terminal", "workflow"])
def test_colour_reaches_the_terminal_and_the_workflow_log_but_no_file(place, capsys, tmp_path):
    ended = a_job("a", "success")
    reply = decode_reply(encode_reply(a_request([ended], "success"), {ended.id: Tail(0, RED)}, 200)[0])
    screen = StringIO()
    console = Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    view = {"pipe": View, "terminal": lambda: LiveView(console), "workflow": ActionsView}[place]()
    Relay(view, OutFolder(tmp_path)).take_reply(reply)
    view.close()
    shown = screen.getvalue() + capsys.readouterr().out
    assert ("\x1b[31mred" in shown) == (place != "pipe")
    assert place != "workflow" or "\n## [error]x\n" in shown
    assert (tmp_path / "a/log.txt").read_text() == "red\n##[error]x\n"


def test_a_queue_timeout_says_how_long_it_waited_and_for_what():
    late = job("a", "timed_out", cause="queue_timeout", attempts=1, queued_seconds=90, reason="No free nodes")
    assert verdict(late) == "timed out after waiting 1m 30s: No free nodes"
