"""Fetching with git over HTTP, which git itself answers, and downloading from Git LFS."""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress

from runferry.sandbox.git_folder import git
from runferry.sandbox.http.auth import ANONYMOUS, authenticate, authorize
from runferry.sandbox.http.routing import SITE, Body, Call
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, file_reply, not_found, reply
from runferry.sandbox.records import StoredRepository

CHALLENGE = {"www-authenticate": 'Basic realm="GitHub"'}
SERVICE_LINE = b"001e# service=git-upload-pack\n0000"
CAPABILITIES = SERVICE_LINE + b"000eversion 2\n000cls-refs\n0019fetch=shallow filter\n0000"


class LargeObject(Body):
    """One Git LFS object that a client asks for."""

    oid: str
    size: int


class Batch(Body):
    """The body of a call to Git LFS's batch API."""

    operation: str
    objects: list[LargeObject]


@SITE.add("GET /{owner}/{name}/info/refs")
def advertise_refs(call: Call) -> Callable[[], HttpResponse]:
    repo = _readable_repository(call)
    if call.query.get("service") != "git-upload-pack":
        raise ApiError(403, "The sandbox takes no pushes.")
    return lambda: _upload_pack(call, repo, "advertisement")


@SITE.add("POST /{owner}/{name}/git-upload-pack")
def upload_pack(call: Call) -> Callable[[], HttpResponse]:
    repo = _readable_repository(call)
    return lambda: _upload_pack(call, repo, "result")


@SITE.add("POST /{owner}/{name}/info/lfs/objects/batch")
def lfs_batch(call: Call) -> HttpResponse:
    repo, batch = _readable_repository(call), call.body(Batch)
    if batch.operation != "download":
        raise ApiError(403, "The sandbox takes no uploads.")
    stored = _large_objects(repo)

    def locate(wanted: LargeObject) -> Json:
        if wanted.oid not in stored:
            return wanted.model_dump() | {"error": {"code": 404, "message": "Object does not exist"}}
        download = {"href": call.signed_url(f"/_lfs/{repo.id}/{wanted.oid}")}
        return wanted.model_dump() | {"authenticated": True, "actions": {"download": download}}

    answer = {"transfer": "basic", "objects": [locate(wanted) for wanted in batch.objects]}
    return reply(answer, headers={"content-type": "application/vnd.git-lfs+json"})


@SITE.add("GET /_lfs/{repository_id}/{oid}")
def lfs_download(call: Call) -> HttpResponse:
    call.check_signature()
    content = _large_objects(call.lookup(call.world.repositories, "repository_id"))[call.params["oid"]]
    return HttpResponse(200, {"content-type": "application/octet-stream"}, content)


def _readable_repository(call: Call) -> StoredRepository:
    header = call.request.headers.get("authorization")
    if header and not header.lower().startswith("basic "):
        raise ApiError(401, "Invalid credentials", CHALLENGE)
    caller = authenticate(call.world, header)
    name = f"{call.params['owner']}/{call.params['name'].removesuffix('.git')}"
    repo = call.world.repository_names.get(name.lower())
    if caller is ANONYMOUS and (repo is None or repo.private):
        raise ApiError(401, "Requires authentication", CHALLENGE)
    if repo is None:
        raise not_found()
    authorize(caller, repo, "contents", "read")
    return repo


def _large_objects(repo: StoredRepository) -> dict[str, bytes]:
    contents = {
        file.large_content for commit in list(repo.commits.values()) for file in commit.files.values()
    }
    return {hashlib.sha256(content).hexdigest(): content for content in contents if content is not None}


def _upload_pack(call: Call, repo: StoredRepository, answer: str) -> HttpResponse:
    protocol = call.request.headers.get("git-protocol", "")
    advertise = answer == "advertisement"
    if advertise and "version=2" in protocol:  # it names no ref, so a large repository need not be ready yet
        return HttpResponse(
            200, {"content-type": "application/x-git-upload-pack-advertisement"}, CAPABILITIES
        )
    refs = {ref: commit.sha for ref, commit in list(repo.refs.items())}
    folder = repo.git_folder.update(list(repo.commits.values()), refs, repo.default_branch)
    command = ["upload-pack", "--stateless-rpc", *(["--advertise-refs"] if advertise else []), str(folder)]
    output = tempfile.TemporaryFile()  # noqa: SIM115 - the reply owns it
    output.write(SERVICE_LINE if advertise else b"")
    output.flush()
    with suppress(subprocess.CalledProcessError):  # git has put the reason there, for the client to show
        git(*command, stdin=call.request.body, protocol=protocol, into=output)
    return file_reply(output, f"application/x-git-upload-pack-{answer}")
