"""Packs a job's artifacts into the archive that the jobs which `download` it unpack over their checkouts."""

import os
import shutil
import tarfile
from pathlib import Path

from runferry.daemon.verdict.files import FetchResult
from runferry.model.common.wording import escaped
from runferry.model.data.plan import JobSpec
from runferry.targets.handover import LONG_AGO, plan_handover


def pack_artifacts(result: FetchResult, spec: JobSpec, archive: Path, min_free_bytes: int) -> str | None:
    """Write the archive, or return why the artifacts cannot be handed over whole. Blocks."""
    archive.unlink(missing_ok=True)
    if result.gaps:
        return result.gaps[0]
    if result.masked:
        return f"{escaped(min(result.masked))} holds a secret, and masking would corrupt it"
    if not result.sizes:
        return f"no artifact matches {', '.join(spec.artifacts)}"
    if shutil.disk_usage(result.folder).free - sum(result.sizes.values()) < min_free_bytes:
        return "the daemon's disk is nearly full"
    plan = plan_handover(spec, result.sizes, result.links)
    with archive.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
            for folder in plan.folders:
                tar.addfile(_entry(folder, 0o755, kind=tarfile.DIRTYPE))
            for name in plan.files:
                with (result.folder / name).open("rb") as content:
                    tar.addfile(_entry(f"{plan.top}/{name}", result.modes[name], result.sizes[name]), content)
            for name, target in plan.links.items():
                link = _entry(f"{plan.top}/{name}", 0o777, kind=tarfile.SYMTYPE)
                link.linkname = target
                tar.addfile(link)
        file.flush()
        os.fsync(file.fileno())  # the job's verdict, which is stored next, promises this file
    return None


def _entry(path: str, mode: int, size: int = 0, kind: bytes = tarfile.REGTYPE) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path)
    entry.mode, entry.size, entry.type, entry.mtime = mode & 0o777, size, kind, LONG_AGO
    return entry
