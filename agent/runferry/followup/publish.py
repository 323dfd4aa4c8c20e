"""Copies the files that were collected for publishing to a destination that the operator has named."""

import asyncio
import hashlib
import mimetypes
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from shlex import quote as shell_word
from urllib.parse import quote

from runferry.errors import InputError, UnavailableError
from runferry.followup.conditions import fill_date
from runferry.followup.context import Context, Ending
from runferry.model.common.globs import S3
from runferry.model.config.sections import Config, DestinationConfig
from runferry.model.data.state import Followup, Request
from runferry.results import wording
from runferry.store.spool import Spool
from runferry.store.storage import BINARY, bucket_config, open_storage
from runferry.targets.hosts import open_host

OWNER_FILE = ".runferry-owner"  # in each published folder: the id of the repository that wrote it
CLEAN_UP_SECONDS = 10  # the daemon's exit may wait for it


async def publish(context: Context, request: Request, followup: Followup) -> Ending:
    settings, config = request.intent.settings.publish, context.config
    assert settings
    policy = config.policy(request.origin)
    granted = policy and any(fnmatchcase(settings.to, pattern) for pattern in policy.publish)
    if not (granted and settings.to in config.destinations):
        raise InputError(f"publish: the destination {settings.to} is not granted")
    destination = config.destinations[settings.to]
    folder = PurePosixPath(fill_date(settings.folder, request.intent.admitted_at, config.time_zone))
    if folder.is_absolute() or ".." in folder.parts:
        raise InputError(f"publish: the folder {folder} is outside the destination")
    files = await asyncio.to_thread(_collected, context.spool, request, folder)
    if not files:
        nothing = f"No job left a file that matches {', '.join(settings.files)}"
        return Ending("failed" if followup.memo["passed"] else "skipped", nothing)
    async with context.locks[f"publish:{settings.to}"]:
        await _claim(context, destination, request, folder, files)
    await _copy(config, destination, files, request.id)
    url = destination.url and destination.url.replace("{folder}", quote(str(folder), safe=""))
    summary = f"Copied {wording.plural(len(files), 'file')} to {settings.to}: {folder}"
    if gap := next(filter(None, (job.findings.unpublished for job in request.jobs)), None):
        return Ending("failed", f"{summary}, but not all ({gap})", url)
    return Ending("done", summary, url)


def _collected(spool: Spool, request: Request, folder: PurePosixPath) -> dict[str, Path]:
    """By their paths in the destination. Each job has a folder there, since a matrix's files share names."""
    files = {}
    for job in request.jobs:
        top = spool.job_folder(job) / "publish"
        for path in sorted(top.rglob("*")):
            if path.is_file():
                files[str(folder / job.spec.slug / path.relative_to(top))] = path
    return files


async def _claim(
    context: Context,
    destination: DestinationConfig,
    request: Request,
    folder: PurePosixPath,
    names: Iterable[str],
) -> None:
    """Mark the folder as this repository's. Raises InputError if a file would land in another one's folder."""
    repository_id = str(request.origin.repository.id)
    owner_files = sorted({str(each / OWNER_FILE) for name in names for each in PurePosixPath(name).parents})
    if others := set((await _read(context.config, destination, owner_files)).split()) - {repository_id}:
        raise InputError(
            f"publish: another repository (id {min(others)[:20]}) has written to {folder}, or to a folder above or "
            f"below it. Choose another folder, or have the operator delete its {OWNER_FILE}"
        )
    own = context.spool.request_folder(request.id) / OWNER_FILE
    await asyncio.to_thread(own.write_text, f"{repository_id}\n")
    await _copy(context.config, destination, {str(folder / OWNER_FILE): own}, request.id)


async def _read(config: Config, destination: DestinationConfig, names: Iterable[str]) -> str:
    """The text of those files that exist, one after another."""
    if not destination.path.startswith(S3):
        paths = (shell_word(posixpath.join(destination.path, name)) for name in names)
        script = "set -e\n" + "".join(f"[ ! -e {path} ] || head -c 100 -- {path}\n" for path in paths)
        host = open_host(destination)
        try:
            return (await host.run(script)).checked("learn whose the folder is")
        finally:
            await host.close()
    bucket, _, prefix = destination.path.removeprefix(S3).partition("/")
    async with open_storage(bucket_config(bucket, config.storage)) as storage:
        keys = (posixpath.join(prefix, name) for name in names)
        found = [
            key for key in keys async for each in storage.list(key) if each.key == key and each.size < 100
        ]
        chunks = [chunk for key in found async for chunk in storage.read(key)]
    return b"".join(chunks).decode(errors="replace")


async def _copy(
    config: Config, destination: DestinationConfig, files: Mapping[str, Path], request_id: str
) -> None:
    if not destination.path.startswith(S3):
        await _copy_to_host(destination, files, request_id)
        return
    bucket, _, prefix = destination.path.removeprefix(S3).partition("/")
    async with open_storage(bucket_config(bucket, config.storage)) as storage:
        for name, path in files.items():
            await storage.put_file(
                posixpath.join(prefix, name), path, mimetypes.guess_type(name)[0] or BINARY
            )


async def _copy_to_host(destination: DestinationConfig, files: Mapping[str, Path], request_id: str) -> None:
    """Files appear whole, and can be read by whoever can enter the destination."""
    finals = {posixpath.join(destination.path, name): path for name, path in files.items()}
    folders = sorted({posixpath.dirname(final) for final in finals})
    drafts = {final: _draft_of(final, request_id) for final in finals}
    moves = ["set -e"]
    host = open_host(destination)
    try:
        making = ["set -e", "umask 022", *(f"mkdir -p -- {shell_word(folder)}" for folder in folders)]
        (await host.run("\n".join(making))).checked("create the folders")
        for final, draft in drafts.items():
            await host.put(finals[final], draft)
            moves += [
                f"chmod 644 -- {shell_word(draft)}",
                f"mv -fT -- {shell_word(draft)} {shell_word(final)}",
            ]
        (await host.run("\n".join(moves), timeout=600)).checked("put the files in place")
    except BaseException:  # a cancel too
        names = " ".join(map(shell_word, drafts.values()))
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(CLEAN_UP_SECONDS):
                await host.run(f"printf '%s\\0' {names} | xargs -0 rm -f --")
        raise
    finally:
        await host.close()


def _draft_of(final: str, request_id: str) -> str:
    """The same on every try, so that a try replaces what a killed daemon has left."""
    digest = hashlib.sha256(f"{request_id} {final}".encode(errors="replace")).hexdigest()[:16]
    return posixpath.join(posixpath.dirname(final), f".runferry-{digest}")
