"""What the daemon reaches beside GitHub: targets, storage, registries and destinations."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from shlex import quote
from uuid import uuid4

from runferry.errors import RunferryError, UnavailableError
from runferry.model.common.globs import S3
from runferry.model.config.sections import BatchConfig, Config, DestinationConfig, StorageConfig
from runferry.operator.targets import connected
from runferry.registry.client import open_registry
from runferry.store.storage import bucket_config, open_storage
from runferry.targets.hosts import open_host
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import OWN_USER_FIX, own_user, private_files, targets_of_own_user

EXPOSURE = "keys and jobs"
PROBE = b"Written by runferry doctor.\n"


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


async def diagnose_stores(config: Config) -> AsyncIterator[Diagnosis]:
    if storage := config.storage:
        fix = (
            "Check `bucket`, `endpoint_url` and this user's AWS credentials. "
            f"They need PutObject, GetObject, DeleteObject and ListBucket under {storage.prefix}/."
        )
        yield await _tried("storage", storage.bucket, _use_bucket(storage), fix)
    for host in config.registries:
        fix = f'Check the login and `ca_file` in [registries."{host}"].'
        yield await _tried("registry", host, _log_in(config, host), fix)
    for name, destination in config.destinations.items():
        fix = f"Set `path` in [destinations.{name}] to a place that can be written."
        yield await _tried("destination", name, _write_to(config, destination), fix)


async def _tried(subject: str, name: str, attempt: Awaitable[None], fix: str) -> Diagnosis:
    try:
        await attempt
    except RunferryError as error:
        return Diagnosis(subject, "failure", f"{name}: {error}", fix)
    return Diagnosis(subject, "ok", f"{name} works")


async def _use_bucket(config: StorageConfig, folder: str = "") -> None:
    key = f"{folder}/doctor-{uuid4().hex}".lstrip("/")
    async with open_storage(config) as storage:
        await storage.put(key, PROBE)
        try:
            read = b"".join([chunk async for chunk in storage.read(key)])
            listed = [each.key async for each in storage.list(key)]
        finally:
            await storage.delete([key])
    if (read, listed) != (PROBE, [key]):
        raise UnavailableError("A written object did not come back")


async def _log_in(config: Config, host: str) -> None:
    async with open_registry(config, host) as registry:
        await registry.ping()


async def _write_to(config: Config, destination: DestinationConfig) -> None:
    if destination.path.startswith(S3):
        bucket, _, folder = destination.path.removeprefix(S3).partition("/")
        await _use_bucket(bucket_config(bucket, config.storage), folder.strip("/"))
        return
    host, path = open_host(destination), quote(destination.path)
    try:
        script = f'umask 022; mkdir -p -- {path} && probe=$(mktemp -p {path}) && rm -- "$probe"'
        (await host.run(script)).checked("write there")
    finally:
        await host.close()
