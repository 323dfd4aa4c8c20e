"""Lists the caches on the targets, and clears them under the daemon's rule: never under a job."""

import asyncio
import time
from collections.abc import Callable, Sequence

from runferry.daemon.cleanup.caches import remove_unless_used
from runferry.errors import InputError, RunferryError
from runferry.model.config.sections import Config
from runferry.model.rules.caches import caches_in_use, target_of
from runferry.operator.reading import open_reader, require_record
from runferry.operator.targets import connected
from runferry.results.wording import duration
from runferry.store.cache_uses import CacheUses
from runferry.targets.caches import CacheFolder

Say = Callable[[str], None]


class Caches:
    """Goes through the caches that the words name, or all of them if there is no word."""

    def __init__(self, config: Config, words: Sequence[str], clear: bool, say: Say) -> None:
        self._config, self._clear, self._say = config, clear, say
        self._words = {word.lower() for word in words}
        self._unmatched = set(self._words)
        self._uses = CacheUses(config.state_dir)
        self._is_complete = True

    async def run(self) -> bool:
        """Whether all of it could be done. A target that fails does not stop the others."""
        require_record(self._config.state_dir)
        await asyncio.gather(*map(self._visit, self._config.targets))
        if self._unmatched and self._is_complete:
            raise InputError(f"There is no cache of {min(self._unmatched)}. `runferry cache` lists them.")
        return self._is_complete

    async def _visit(self, target: str) -> None:
        try:
            async with connected(self._config, target) as backend, backend.open_caches() as folder:
                names = [name for name in await folder.names() if target_of(name) == target] if folder else []
                if not (names or self._words):
                    self._say(f"{target}: no caches")
                if folder:
                    for name in names:
                        await self._treat(folder, name)
                    if self._clear:
                        await folder.purge()
        except (RunferryError, OSError) as error:
            self._is_complete = False
            self._say(f"{target}: {error}")

    async def _treat(self, folder: CacheFolder, name: str) -> None:
        now = time.time()
        use = self._uses.last(name, now)
        known_as = {name.lower(), use.repository.lower()}
        if self._words and not self._words & known_as:
            return
        self._unmatched -= known_as
        title = f"{name} ({use.repository}, {use.scope})" if use.repository else name
        if not self._clear:
            when = "in use" if name in self._in_use() else f"last used {duration(max(0, now - use.at))} ago"
            self._say(f"{title}: {await folder.size(name) >> 20:,} MB, {when}")
        elif await remove_unless_used(folder, self._uses, name, self._in_use):
            self._say(f"{title}: cleared")
        else:
            self._is_complete = False
            self._say(
                f"{title}: not cleared, since a job is using it. Wait for it, or `runferry drain` first"
            )

    def _in_use(self) -> set[str]:
        with open_reader(self._config.state_dir) as reader:
            return caches_in_use(reader.open_requests())
