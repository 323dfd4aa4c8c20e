"""The folder that `--out` names."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from runferry.errors import InputError, RunferryError
from runferry.model.protocol.reply import Reply
from runferry.results.result_files import job_files, request_files

RESULT_FILE = "result.json"
VERDICT_FILES = ("status.json", "sitrep.json", "badge.json", "baseline.json")
RESULT_FIELDS = {
    *("name", "slug", "matrix", "conclusion", "cause", "reason", "error", "state", "exitcode", "native_id"),
    *("attempts", "queued_seconds", "run_seconds", "tests", "reused_from", "nodes", "outputs", "target"),
}


class OutFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.result_file = self.path / RESULT_FILE
        self._begun: set[str] = set()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._remove_earlier_verdicts()
            self.result_file.write_bytes(b"")  # finds out now whether it can be written
            self.result_file.unlink()
        except FileExistsError:
            raise InputError(f"--out {path}: is a file, and should be a folder") from None
        except OSError as error:
            raise InputError(f"--out {path}: {error.strerror}") from error

    def append_log(self, slug: str, lines: Sequence[str]) -> None:
        with self._writing(), (self._folder(slug) / "log.txt").open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)

    def write_results(self, reply: Reply) -> None:
        with self._writing():
            for job in reply.jobs:
                for name, content in job_files(job).items():
                    _write_json(self._folder(job.slug) / name, content)
            for name, content in request_files(reply.name, reply.conclusion, reply.jobs).items():
                _write_json(self.path / name, content)
            result = {
                "version": 1,
                "request": reply.request,
                "conclusion": reply.conclusion,
                "reason": reply.reason,
                "outputs": reply.outputs,
                "jobs": [job.model_dump(include=RESULT_FIELDS) for job in reply.jobs],
            }
            _write_json(self.result_file, result)

    def _remove_earlier_verdicts(self) -> None:
        """They must not pass for this request's, if it ends before it has any."""
        with suppress(FileNotFoundError, ValueError):
            earlier = Reply.model_validate_json(self.result_file.read_bytes())  # it has a part of the fields
            paths = [self.path / name for name in request_files("", None, ())]
            paths += [self._place(job.slug) / name for job in earlier.jobs for name in VERDICT_FILES]
            for path in paths:
                path.unlink(missing_ok=True)

    def _place(self, slug: str) -> Path:
        is_plain = re.fullmatch(r"\w[\w.-]{0,199}", slug) and not slug.endswith(".json")
        return self.path / (slug if is_plain else hashlib.sha256(slug.encode()).hexdigest()[:16])

    def _folder(self, slug: str) -> Path:
        folder = self._place(slug)
        if slug not in self._begun:
            self._begun.add(slug)
            (folder / "artifacts").mkdir(parents=True, exist_ok=True)
            (folder / "log.txt").write_bytes(b"")
        return folder

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunferryError(f"cannot write to {self.path}: {error.strerror}") from error


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
