"""A bisection as it is stored, and as it is told. Pure."""

from runferry.followup.bisect.image_range import ImageRange
from runferry.followup.bisect.reruns import SourceCommits
from runferry.followup.bisect.search import Finding, ImageTrial, runs
from runferry.model.common.base import Value
from runferry.results import markdown, wording

_RESULTS = {"good": "✅ passed", "bad": "❌ failed", "skipped": "⏭️ skipped", "missing": "⏭️ not run"}


class Search(Value):
    """A bisection's progress: the job, the images to search, and the runs so far."""

    job: str  # its name
    image_range: ImageRange
    trials: tuple[ImageTrial, ...] = ()

    def name(self, image: int) -> str:
        return self.image_range.images[image].name


def headline(search: Search, finding: Finding) -> str:
    """One line of plain text."""
    good, bad = search.name(finding.good), search.name(finding.bad)
    if len(search.image_range.images) == 1:
        return f"The image that failed is {good} itself, so the cause is the cluster or the repository"
    unconfirmed = "" if finding.confirmed else " (not confirmed by a second run)"
    return {
        "culprit": f"The first bad image is {bad}{unconfirmed}",
        "range": f"The first bad image comes after {good}, and is {bad} at the latest",
        "not_the_image": f"The verified image {good} fails too: the cause is the cluster or the repository",
        "conflict": f"The evidence conflicts: {bad} both passed and failed. The job may be flaky, or the "
        "cluster may have changed",
        "unknown": f"The verified image {good} could not be tried: {search.trials[-1].reason}",
    }[finding.kind]


def comment(search: Search, finding: Finding, sources: list[SourceCommits], notes: list[str]) -> str:
    ends = {"Last good": finding.good, "First known bad": finding.bad}
    images = (
        f"- {end}: {markdown.code(search.image_range.images[image].pinned)}" for end, image in ends.items()
    )
    parts = [
        f"### Bisection of {markdown.text(search.job)}",
        f"**{markdown.text(headline(search, finding))}.**",
        "\n".join(images) if finding.kind in ("culprit", "range") else "",
        markdown.table(
            ("Source", "Commits"), ([markdown.text(each.folder), _range(each)] for each in sources)
        ),
        *(f"{markdown.text(note)}." for note in notes if note),
        f"It took {wording.plural(runs(search.trials), 'run')}.",
        markdown.table(
            ("Image", "Result", "Reason", "Request"), (_row(search, each) for each in search.trials)
        ),
    ]
    return markdown.document(parts, 60_000)


def _row(search: Search, trial: ImageTrial) -> list[str]:
    name, reason = markdown.text(search.name(trial.image)), markdown.text(trial.reason, 200)
    return [name, _RESULTS[trial.result], reason, trial.request]


def _range(source: SourceCommits) -> str:
    if not (source.good and source.bad):
        return f"could not be read in the {'good' if source.bad else 'bad'} image"
    if source.good == source.bad:
        return f"unchanged at `{source.good[:12]}`"
    return markdown.link(f"`{source.good[:12]}...{source.bad[:12]}`", source.compare_url)
