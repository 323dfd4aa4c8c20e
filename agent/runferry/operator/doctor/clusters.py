"""What the daemon reaches beside GitHub: targets, storage, registries and destinations."""

from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from shlex import quote
from uuid import uuid4

from runferry.errors import RunferryError, UnavailableError
from runferry.model.common.globs import S3
from runferry.model.config.sections import Config, DestinationConfig, StorageConfig
from runferry.operator.doctor import disk
from runferry.operator.targets import connected
from runferry.registry.client import open_registry
from runferry.store.storage import bucket_config, open_storage
from runferry.targets.batch.target import BatchTarget
from runferry.targets.hosts import open_host
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import (
    ACCEPT_RISK,
    SAFE_LAYOUTS,
    JobAccess,
    configured_access,
    own_user,
    probe_access,
)

EXPOSURE = "keys and jobs"
PROBE = b"Written by runferry doctor.\n"


async def diagnose_target(config: Config, config_file: Path, name: str) -> AsyncIterator[Diagnosis]:
    try:
        async with connected(config, name) as target:
            found = await target.diagnose()
            for diagnosis in found:
                yield diagnosis
            is_reached = any(each.subject == "workspace" for each in found)
            if is_reached or configured_access(config.targets[name]).reaches_daemon:
                yield _exposure(config, await probe_access(config, config_file, name, target))
            if is_reached and isinstance(target, BatchTarget):
                yield await disk.measure(target.folder.host, target.folder.layout.root)
    except (RunferryError, OSError) as error:
        yield Diagnosis("connection", "failure", str(error), f"Check [targets.{name}] in the config.")


def _exposure(config: Config, access: JobAccess) -> Diagnosis:
    if not access.reaches_daemon:
        return Diagnosis(
            EXPOSURE, "ok", "The job user can neither read the daemon's keys nor change its config"
        )
    files = ", ".join(map(str, access.files)) or "the App's key, the config and every secret"
    detail = f"Jobs run as {access.account}, who can reach {files}"
    if access.account != f"the Unix user {own_user()}":
        return Diagnosis(EXPOSURE, "failure", detail, "Make these and their folders the daemon user's alone.")
    if config.jobs_share_my_account:
        return Diagnosis(EXPOSURE, "warning", f"{detail}, as `jobs_share_my_account` allows", SAFE_LAYOUTS)
    return Diagnosis(
        EXPOSURE, "failure", f"{detail}. The daemon will not start", f"{SAFE_LAYOUTS} {ACCEPT_RISK}"
    )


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
