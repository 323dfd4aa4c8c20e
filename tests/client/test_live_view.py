from io import StringIO

from rich.console import Console

from runferry.client.output.live_view import LiveView
from runferry.model.protocol.reply import JobReport, Reply


def test_a_crowded_table_keeps_the_failed_job_and_text_stays_text():
    screen = StringIO()
    view = LiveView(Console(file=screen, width=80, height=20))
    jobs = [JobReport(name=f"shard {n}", slug=str(n), conclusion="success") for n in range(99)]
    failed = JobReport(name="[bold]last", slug="last", conclusion="failure", reason="Out of \x1b[2Jmemory")
    view.update(Reply(request="r", jobs=[*jobs, failed]))
    view.log(failed, ["[red]a line[/]"])
    view.close()
    lines = [" ".join(line.split()) for line in screen.getvalue().splitlines()]
    assert lines[0] == "[bold]last │ [red]a line[/]"
    assert lines[-2:] == ["[bold]last failure Out of memory", "and 93 more"]
