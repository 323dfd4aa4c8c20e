"""A commit's files: one at a time, as a list, or all as a tarball behind a redirect."""

import base64
from collections.abc import Callable
from urllib.parse import quote

from runferry.sandbox.commits import SUBMODULE, SYMLINK, AnyFile, Commit, Files, children, store_tree
from runferry.sandbox.http.routing import API, SITE, Call
from runferry.sandbox.http.shapes import repo_url
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, not_found, reply

INLINE_BYTES = 1024 * 1024  # a larger file comes without content, unless it is asked for raw
FOLDER_ENTRIES = 1000
KINDS = {SYMLINK: "symlink", SUBMODULE: "submodule"}


@API.add("GET {repo}/tarball/{ref*}", "contents:read")
def get_tarball(call: Call) -> HttpResponse:
    commit = _commit(call, call.params["ref"])
    return HttpResponse(302, {"location": call.signed_url(f"/_codeload/{call.repo.id}/{commit.sha}")}, b"")


@SITE.add("GET /_codeload/{repository_id}/{sha}")
def download_tarball(call: Call) -> Callable[[], HttpResponse]:
    call.check_signature()
    repo = call.lookup(call.world.repositories, "repository_id")
    commit = repo.commits[call.params["sha"]]
    top = f"{repo.owner.login}-{repo.name}-{commit.sha[:7]}"
    return lambda: HttpResponse(200, {"content-type": "application/x-gzip"}, commit.tarball(top))


@API.add("GET {repo}/contents", "contents:read")
@API.add("GET {repo}/contents/{path*}", "contents:read")
def get_contents(call: Call) -> Callable[[], HttpResponse]:
    commit, path = _commit(call, call.query.get("ref")), call.params.get("path", "").strip("/")

    def read() -> HttpResponse:
        files = commit.files
        return _file(call, path, files[path]) if path in files else _folder(call, path, files)

    return read


def _commit(call: Call, ref: str | None) -> Commit:
    if commit := call.repo.resolve(ref or "HEAD"):
        return commit
    raise ApiError(404, f"No commit found for the ref {ref}")


def _file(call: Call, path: str, file: AnyFile) -> HttpResponse:
    if ".raw" in call.request.headers.get("accept", ""):
        return HttpResponse(200, {"content-type": "application/vnd.github.raw"}, file.content)
    entry = _file_entry(call, path, file)
    if file.mode == SYMLINK:
        return reply(entry | {"target": file.content.decode(errors="replace")})
    if file.mode == SUBMODULE:
        return reply(entry | {"submodule_git_url": entry["url"]})
    if file.size > INLINE_BYTES:
        return reply(entry | {"encoding": "none", "content": ""})
    return reply(entry | {"encoding": "base64", "content": base64.encodebytes(file.content).decode()})


def _folder(call: Call, path: str, files: Files) -> HttpResponse:
    prefix = f"{path}/" if path else ""
    top, folders = children(
        {p.removeprefix(prefix): file for p, file in files.items() if p.startswith(prefix)}
    )
    if not top and not folders:
        raise not_found()
    entries = [_file_entry(call, prefix + name, file) for name, file in top.items()]
    entries += [
        _entry(call, prefix + name, "dir", store_tree({}, below), 0) for name, below in folders.items()
    ]
    return reply(sorted(entries, key=lambda entry: entry["name"])[:FOLDER_ENTRIES])


def _file_entry(call: Call, path: str, file: AnyFile) -> Json:
    return _entry(call, path, KINDS.get(file.mode, "file"), file.store({}), file.size)


def _entry(call: Call, path: str, kind: str, sha: str, size: int) -> Json:
    url = f"{repo_url(call.world, call.repo)}/contents/{quote(path, errors='surrogateescape')}"
    return {
        "type": kind,
        "name": path.rpartition("/")[2],
        "path": path,
        "sha": sha,
        "size": size,
        "url": url,
        **dict.fromkeys(("git_url", "html_url", "download_url")),
        "_links": {"self": url, "git": None, "html": None},
    }
