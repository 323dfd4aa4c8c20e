import asyncio
import base64
import datetime
import json
import socket
import subprocess
import time

import jwt
import pytest
from aiohttp import ClientTimeout, web
from aiohttp.test_utils import TestServer as Server
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from runferry.errors import InputError, UnavailableError
from runferry.followup.bisect.image_range import find_image_range
from runferry.model.common.images import Reference
from runferry.model.config.sections import Config
from runferry.registry.client import open_registry
from tests.support.certificates import server_tls
from tests.support.lab import lab_env
from tests.support.registry import Images, basic, digest_of
from tests.support.waiting import until

DIGEST = "sha256:" + "0" * 64


def connect(host, **settings):
    github = {"app_id": 1, "private_key_file": "unused"}
    return open_registry(Config(state_dir="unused", github=github, registries={host: settings}), host)


def named(images, version):
    return Reference(images.host, images.path, version)


def serving(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    return Server(app)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("ghcr.io#acme/jax:2026-12-25 ", "ghcr.io/acme/jax:2026-12-25"),
        (f"localhost:5000/a/b:tag@{DIGEST}", f"localhost:5000/a/b@{DIGEST}"),
        ("ghcr.io/acme/../other:1", None),
        ("ghcr.io/acme/jax:1?x=y", None),
        ("/images/jax.sqsh", None),
        ("", None),
    ],
)
def test_image_names(text, meaning):
    if meaning:
        assert str(Reference.parse(text)) == meaning
    else:
        with pytest.raises(InputError, match="not the name of an image"):
            Reference.parse(text)


@pytest.fixture
async def token_images(tmp_path, closed_port):
    """The lab's registry program again, now behind a token service that grants what is asked for."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tokens")
    now, hour = datetime.datetime.now(datetime.UTC), datetime.timedelta(hours=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + hour).sign(
        key, hashes.SHA256()
    )
    (tmp_path / "tokens.pem").write_bytes(certificate.public_bytes(Encoding.PEM))

    def token(scopes):
        parts = (scope.split(":") for scope in scopes)
        access = [
            {"type": kind, "name": path, "actions": actions.split(",")} for kind, path, actions in parts
        ]
        claims = {"iss": "tokens", "aud": "lab", "exp": int(time.time()) + 300, "access": access}
        chain = [base64.b64encode(certificate.public_bytes(Encoding.DER)).decode()]
        return jwt.encode(claims, key, "ES256", {"x5c": chain})

    async def grant(request):
        if request.headers.get("Authorization") != basic("ci", "sesame"):
            raise web.HTTPUnauthorized
        return web.json_response({"token": token(request.query.getall("scope"))})

    async with serving(grant) as service:
        trust = {"realm": str(service.make_url("/token")), "service": "lab", "issuer": "tokens"}
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(tmp_path / "data")}},
            "http": {"addr": f"127.0.0.1:{closed_port}"},
            "auth": {"token": trust | {"rootcertbundle": str(tmp_path / "tokens.pem")}},
        }
        (tmp_path / "registry.yml").write_text(json.dumps(config))
        command = [lab_env("registry")["REGISTRY_PROGRAM"], "serve", tmp_path / "registry.yml"]
        with subprocess.Popen(
            command, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                await until(lambda: is_listening(closed_port))
                images = Images(f"127.0.0.1:{closed_port}", "ci", "sesame", tmp_path)
                images.settings["auth_host"] = f"127.0.0.1:{service.port}"
                scopes = [f"repository:{images.path}{end}:pull,push" for end in ("", "-verified")]
                images.authorization = f"Bearer {token(scopes)}"
                yield images
            finally:
                process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=["images", "token_images"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.registry
@pytest.mark.parametrize("architectures", [(), ("amd64", "arm64")])
async def test_an_image_keeps_its_digest_under_a_new_name(either, architectures):
    digest = either.push("nightly", architectures)
    async with connect(either.host, **either.settings) as registry:
        image = await registry.resolve(named(either, "nightly"))
        assert image == named(either, digest)
        assert await registry.resolve(named(either, "absent")) is None
        for path in (either.path, f"{either.path}-verified"):
            await registry.copy(image, image.beside(path).at("latest-verified"))
            assert either.pull("latest-verified", path) == digest


@pytest.mark.registry
async def test_a_wrong_password_is_a_refusal_that_names_the_section(either, tmp_path):
    (tmp_path / "registry-password").write_text("wrong")
    async with connect(either.host, **either.settings) as registry:
        with pytest.raises(InputError, match=r"401.*check the login in \[registries"):
            await registry.resolve(named(either, "nightly"))


@pytest.mark.registry
async def test_the_login_goes_to_no_token_service_that_the_operator_has_not_named(token_images):
    async with connect(token_images.host, **token_images.settings | {"auth_host": None}) as registry:
        with pytest.raises(InputError, match="should set auth_host"):
            await registry.tags(named(token_images, "latest"))


@pytest.mark.registry
async def test_the_image_range_goes_by_number_and_holds_each_image_once(images):
    digests = {number: images.push(f"nightly-{number}") for number in (7, 8, 9, 11, 12, 13)}
    images.tag(digests[9], "nightly-10")
    images.tag(digests[8], "verified")
    images.tag(images.push("other"), "lost")
    async with connect(images.host, **images.settings) as registry:

        async def tags(good, bad):
            image_range = await find_image_range(
                registry, named(images, good), named(images, digests[bad]), "nightly-*"
            )
            return [image.name.rpartition(":")[2] for image in image_range.images], image_range.note

        assert await tags("verified", 12) == (["nightly-8", "nightly-9", "nightly-11", "nightly-12"], "")
        assert await tags("verified", 8) == (["verified"], "")
        names, note = await tags("lost", 12)
        assert (names, "images between are unknown" in note) == (["lost", "nightly-12"], True)
        with pytest.raises(InputError, match="no verified image"):
            await tags("absent", 12)


async def test_a_registry_that_is_not_in_the_config_is_not_contacted():
    config = Config(state_dir="unused", github={"app_id": 1, "private_key_file": "unused"})
    with pytest.raises(InputError, match=r'has no \[registries."localhost:5000"\]'):
        async with open_registry(config, "localhost:5000"):
            pass


async def test_pages_come_from_the_registry_itself_and_a_digest_header_is_optional():
    async def elsewhere(request):
        pytest.fail("another host was contacted")

    async def answer(request):
        if "/manifests/" in request.path:
            return web.Response(body=b"{}")
        if request.query.get("last") == "b":
            return web.json_response({"tags": ["c", "../d"]})
        link = f'<{other.make_url("/v2/pax/tags/list?last=b")}>; rel="next"'
        return web.json_response({"tags": ["a", "b"]}, headers={"Link": link})

    async with serving(elsewhere) as other, serving(answer) as server:
        image = Reference(f"127.0.0.1:{server.port}", "pax")
        async with connect(image.host, plain_http=True) as registry:
            assert await registry.tags(image) == ["a", "b", "c"]
            assert (await registry.resolve(image)).version == digest_of(b"{}")
            with pytest.raises(InputError, match="does not have that digest"):
                await registry.copy(image.at(DIGEST), image)


@pytest.mark.parametrize(
    ("response", "error", "words"),
    [
        ({"status": 503}, UnavailableError, "answered 503"),
        ({"status": 429}, UnavailableError, "answered 429"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, InputError, "answered 307"),
        ({"text": "<html>"}, UnavailableError, "cannot be read"),
        (
            {"status": 401, "headers": {"WWW-Authenticate": "Bearer junk"}},
            UnavailableError,
            "no usable token",
        ),
        ({"body": bytes(9 * 2**20)}, InputError, "more than 8 MiB"),
        (None, UnavailableError, "no answer in time"),
    ],
)
async def test_a_faulty_registry(monkeypatch, response, error, words):
    over = asyncio.Event()

    async def answer(request):
        if response is None:
            await over.wait()
        return web.Response(**response or {})

    if response is None:
        monkeypatch.setattr("runferry.registry.http.TIMEOUT", ClientTimeout(0.05))
    async with serving(answer) as server, connect(f"127.0.0.1:{server.port}", plain_http=True) as registry:
        with pytest.raises(error, match=words):
            await registry.tags(Reference("unused", "pax"))
        over.set()


async def test_the_proxy_is_used_and_its_password_is_not_shown(monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        host = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        monkeypatch.setenv("https_proxy", f"http://ada:hunter2@{host}")
        monkeypatch.setenv("no_proxy", "")
        async with connect(host) as registry:
            with pytest.raises(UnavailableError, match=r"registry [\d.:]+: 407 Who are you$"):
                await registry.tags(Reference(host, "pax"))
    assert asked[0].startswith(f"CONNECT {host} ".encode())


MANIFEST = b'{"mediaType": "application/vnd.oci.image.manifest.v1+json"}'


@pytest.mark.parametrize(
    ("scheme", "path", "problem"),
    [
        ("https", "true", None),
        ("https", "altered", "does not have that digest"),
        ("https", "circle", "redirects more than 5 times"),
        ("http", "true", "without TLS"),
    ],
)
async def test_a_redirect_of_a_manifest_is_followed_without_the_login(tmp_path, scheme, path, problem):
    asked, stored = [], []

    async def file_store(request):
        asked.append((request.headers.get("Authorization"), request.raw_path.partition("?")[2]))
        if path == "circle":
            raise web.HTTPFound("/circle?sign=a%2Fb")
        return web.Response(body=MANIFEST + b" " * (path == "altered"))

    async def answer(request):
        if request.headers.get("Authorization") != basic("ci", "sesame"):
            raise web.HTTPUnauthorized
        if request.method == "PUT":
            stored.append((request.content_type, await request.read()))
            return web.Response(status=201)
        location = f"{scheme}://127.0.0.1:{other.port}/{path}?sign=a%2Fb"
        return web.Response(
            status=307, headers={"Location": location, "Docker-Content-Digest": digest_of(MANIFEST)}
        )

    other = serving(file_store)
    await other.start_server(ssl=server_tls(tmp_path))
    (tmp_path / "password").write_text("sesame")
    settings = {"username": "ci", "password_file": tmp_path / "password", "ca_file": tmp_path / "ca.pem"}
    async with other, serving(answer) as server:
        image = Reference(f"127.0.0.1:{server.port}", "pax")
        async with connect(image.host, plain_http=True, **settings) as registry:
            if problem:
                with pytest.raises(InputError, match=problem):
                    await registry.resolve(image)
                return
            pinned = await registry.resolve(image)
            await registry.copy(pinned, image)
    assert (pinned.version, stored) == (digest_of(MANIFEST), [(json.loads(MANIFEST)["mediaType"], MANIFEST)])
    assert set(asked) == {(None, "sign=a%2Fb")}
