"""Each target, and whether its jobs could read a key."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from shlex import quote

from runferry.errors import RunferryError
from runferry.model.config.sections import BatchConfig, Config
from runferry.operator.targets import connected
from runferry.targets.hosts import open_host
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import OWN_USER_FIX, own_user, private_files, targets_of_own_user

EXPOSURE = "keys and jobs"


async def diagnose_target(config: Config, name: str) -> AsyncIterator[Diagnosis]:
    section = config.targets[name]
    try:
        async with connected(config, name) as target:
            found = await target.diagnose()
        for diagnosis in found:
            yield diagnosis
        if name in targets_of_own_user(config):
            detail = f"Jobs run as {own_user()}, so they can read the App's key and every secret"
            yield Diagnosis(EXPOSURE, "warning", detail, OWN_USER_FIX)
        elif isinstance(section, BatchConfig) and any(each.subject == "workspace" for each in found):
            yield await _exposure_over_ssh(config, section)
    except (RunferryError, OSError) as error:
        yield Diagnosis("connection", "failure", str(error), f"Check [targets.{name}] in the config.")


async def _exposure_over_ssh(config: Config, section: BatchConfig) -> Diagnosis:
    """Asks the job user to read each key. The digest tells the daemon's file from another of that path."""
    digests = await asyncio.to_thread(_digests, private_files(config))
    host = open_host(section)
    try:
        result = await host.run("id -nu\n" + "\n".join(f"sha256sum <{quote(str(path))}" for path in digests))
    finally:
        await host.close()
    readable = [str(path) for path, digest in digests.items() if digest in result.text]
    if not readable:
        return Diagnosis(EXPOSURE, "ok", "The job user cannot read the daemon's keys")
    detail = f"Jobs can read {', '.join(readable)}"
    if own_user() in result.text.splitlines():
        return Diagnosis(EXPOSURE, "warning", detail, OWN_USER_FIX)
    return Diagnosis(EXPOSURE, "failure", detail, "Make the files the daemon user's own, with mode 600.")


def _digests(paths: list[Path]) -> dict[Path, str]:
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if os.access(path, os.R_OK)}
