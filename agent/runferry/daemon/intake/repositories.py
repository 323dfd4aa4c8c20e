"""Which repositories the daemon serves: those that the config lists and the App is installed on."""

import structlog

from runferry.daemon.core.context import DaemonContext
from runferry.github.installations import Installations
from runferry.model.data.origin import Repository

log = structlog.get_logger()

NAMES_KEY = "repository-names"


class Repositories:
    """Matches the App's installations with the config, and remembers names across renames."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._installations = Installations(context.api)

    async def find(self) -> list[Repository]:
        config, record = self._context.config, self._context.record
        listed = {name.lower() for name in config.repos}
        installed = await self._installations.repositories({name.partition("/")[0] for name in listed})
        known = record.get_value(NAMES_KEY) or {}
        taken = {repository.name.lower() for repository in installed}
        served = []
        for repository in installed:
            earlier = known.get(str(repository.id), "")
            if earlier.lower() in listed - taken and repository.name.lower() not in listed:
                # Renamed. It keeps its policy, and GitHub redirects, until another repository takes the name.
                served.append(repository.model_copy(update={"name": earlier}))
            elif config.repo_section(repository.name):
                served.append(repository)
        names = {str(repository.id): repository.name for repository in served}
        if not names.items() <= known.items():  # those that are absent now may be back
            record.set_value(NAMES_KEY, known | names)
        self._report_missing(listed, {name.lower() for name in names.values()})
        return served

    def raise_if_incomplete(self) -> None:
        """An owner that GitHub did not answer for must not keep the others from being served first."""
        for error in self._installations.unanswered.values():
            raise error

    def _report_missing(self, listed: set[str], served: set[str]) -> None:
        answered = {name for name in listed if name.partition("/")[0] not in self._installations.unanswered}
        missing = answered - served - {name.partition("/")[0] + "/*" for name in served}
        for name in sorted(missing - self._context.status.missing):
            log.warning("repository.missing", repository=name, fix="Install the GitHub App on it")
        self._context.status.missing = missing
