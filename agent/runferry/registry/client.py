"""What runferry does in an image registry, through the OCI distribution API: resolve, list and tag."""

import asyncio
import hashlib
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, Field, ValidationError

from runferry.errors import InputError, UnavailableError
from runferry.model.common.images import DIGEST, TAG, Reference
from runferry.model.config.sections import Config, RegistryConfig
from runferry.registry.http import Answer, RegistryHttp

MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
ACCEPT = {"Accept": ", ".join(MANIFEST_TYPES)}
DIGEST_HEADER = "Docker-Content-Digest"
TAGS_PER_PAGE = 1000
MAX_PAGES = 500

Document = TypeVar("Document", bound=BaseModel)


class Descriptor(BaseModel):
    """A part of an image, by its digest."""

    digest: str
    urls: list[str] | None = None  # set for a layer that the registry does not hold


class Manifest(BaseModel):
    """An image, or an index of images."""

    media_type: str = Field("", alias="mediaType")
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class TagList(BaseModel):
    """One page of a repository's tags."""

    tags: list[str] | None


class Registry:
    """One image registry that the operator has named."""

    def __init__(self, http: RegistryHttp) -> None:
        self._http = http

    async def ping(self) -> None:
        """Raises unless it answers and takes the login."""
        await self._http.call("GET", "/v2/", ())

    async def resolve(self, image: Reference) -> Reference | None:
        """The image by digest, or None if the registry does not have it. An index keeps its own digest."""
        answer = await self._read("HEAD", image)
        if answer.status == HTTPStatus.NOT_FOUND:
            return None
        digest = answer.headers.get(DIGEST_HEADER, "")
        if answer.redirect is not None or not re.fullmatch(DIGEST, digest):  # the header is optional
            digest = _digest((await self._manifest(image)).body)
        return image if ":" in image.version else image.at(digest)

    async def tags(self, image: Reference) -> list[str]:
        tags: list[str] = []
        query = f"n={TAGS_PER_PAGE}"
        for _ in range(MAX_PAGES):
            answer = await self._http.call("GET", f"/v2/{image.path}/tags/list?{query}", (_pull(image),))
            if answer.status == HTTPStatus.NOT_FOUND:
                raise InputError(f"The registry has no repository {image.repository}")
            tags += (tag for tag in self._parse(TagList, answer).tags or () if re.fullmatch(TAG, tag))
            if answer.next_page is None:
                return tags
            query = answer.next_page.raw_query_string
        raise InputError(f"{image.repository} has more than {MAX_PAGES} pages of tags")

    async def copy(self, source: Reference, destination: Reference) -> None:
        """Give an image, named by digest, another name in this registry. No layer travels."""
        answer = await self._manifest(source)
        manifest = self._parse(Manifest, answer)
        if source.path != destination.path:
            await self._bring_parts(manifest, source, destination)
        # After a redirect to a file store, the header may only say that these are bytes.
        headers = {"Content-Type": manifest.media_type or answer.headers.get("Content-Type", "")}
        path = f"/v2/{destination.path}/manifests/{destination.version}"
        stored = await self._http.call("PUT", path, (_push(destination),), headers, answer.body)
        if stored.status == HTTPStatus.NOT_FOUND:
            raise InputError(f"The registry answered {stored.complaint} to storing {destination}")

    async def _bring_parts(self, manifest: Manifest, source: Reference, destination: Reference) -> None:
        for child in manifest.manifests or ():
            await self.copy(source.at(child.digest), destination.at(child.digest))
        for blob in [manifest.config, *(manifest.layers or ())]:
            if blob and not blob.urls:
                await self._mount(source.at(blob.digest), destination)

    async def _mount(self, blob: Reference, destination: Reference) -> None:
        scopes = (_push(destination), _pull(blob))
        blobs = f"/v2/{destination.path}/blobs"
        answer = await self._http.call(
            "POST", f"{blobs}/uploads/?mount={blob.version}&from={blob.path}", scopes
        )
        if answer.status != HTTPStatus.CREATED:
            raise InputError(
                f"The registry would not share layers of {blob.repository} with {destination.repository} "
                f"(it answered {answer.complaint}). Promote within one repository instead"
            )

    async def _manifest(self, image: Reference) -> Answer:
        answer = await self._read("GET", image)
        if answer.status == HTTPStatus.NOT_FOUND:
            raise InputError(f"The registry no longer has {image}")
        stated = [headers.get(DIGEST_HEADER, "") for headers in (answer.redirect or {}, answer.headers)]
        stated_digest = next((text for text in stated if text.startswith("sha256:")), "")
        digest = image.version if ":" in image.version else stated_digest
        if digest and _digest(answer.body) != digest:
            raise InputError(f"What the registry sent for {image.at(digest)} does not have that digest")
        self._parse(Manifest, answer)  # a redirect to a login page must not give an image its digest
        return answer

    async def _read(self, method: str, image: Reference) -> Answer:
        return await self._http.call(
            method, f"/v2/{image.path}/manifests/{image.version}", (_pull(image),), ACCEPT
        )

    def _parse(self, kind: type[Document], answer: Answer) -> Document:
        try:
            return kind.model_validate_json(answer.body)
        except ValidationError:
            raise UnavailableError(
                f"The registry {self._http.host} sent an answer that cannot be read"
            ) from None


@asynccontextmanager
async def open_registry(config: Config, host: str) -> AsyncIterator[Registry]:
    """The one way to a registry, so that the daemon contacts none that the operator has not named."""
    section = config.registries.get(host)
    if section is None:
        raise InputError(f'registries: the operator\'s config has no [registries."{host}"]')
    try:
        password, tls = await asyncio.to_thread(_read_files, section)
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f'A file named in [registries."{host}"] cannot be read: {cause}') from None
    connector = aiohttp.TCPConnector(ssl=tls, limit=8)
    async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
        yield Registry(RegistryHttp(session, host, section, password))


def _read_files(section: RegistryConfig) -> tuple[str, ssl.SSLContext | bool]:
    password = section.password_file.read_text("utf-8-sig").rstrip() if section.password_file else ""
    return password, ssl.create_default_context(cafile=section.ca_file) if section.ca_file else True


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _pull(image: Reference) -> str:
    return f"repository:{image.path}:pull"


def _push(image: Reference) -> str:
    return f"repository:{image.path}:pull,push"
