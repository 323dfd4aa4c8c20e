"""How checks and the failure issue word a failure's mark."""

from runferry.model.outcome import Mark
from runferry.results import markdown
from runferry.results.wording import plural


def label(mark: Mark | None) -> str:
    """A line of Markdown that fits a table's cell too. Empty without a mark."""
    if mark is None:
        return ""
    branch = markdown.text(mark.branch, 100)
    if mark.kind == "also_failing":
        return f"**also failing on {branch}** since {markdown.code(mark.since[:7])}"
    if mark.kind == "flaky":
        return f"**flaky**: failed {mark.flakes:,} of {plural(mark.runs, 'run')} on code that also passed"
    return "**new**" if mark.is_compared else f"**new** ({branch} has no earlier result)"


def after(text: str, mark: Mark | None) -> str:
    return f"{text} · {label(mark)}" if mark else text
