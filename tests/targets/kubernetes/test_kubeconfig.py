"""Kubeconfigs that kubectl accepts, against a server that says who called."""

import base64
import json
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from runferry.errors import UnavailableError
from runferry.targets.kubernetes.cluster.api import KubernetesApi
from tests.support.certificates import server_tls
from tests.support.kubernetes import config_of

VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
async def call(tmp_path):
    """Calls with a kubeconfig of this user. The cluster's CA has no key identifiers, as in older clusters."""

    async def echo(request):
        return web.json_response({name: request.headers.getall(name) for name in request.headers})

    async def call(user, **more):
        cluster = {"server": f"127.0.0.1:{server.port}", "certificate-authority": "ca.pem", **more}
        content = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(content))
        api = KubernetesApi(config_of(kubeconfig=tmp_path / "kubeconfig"))
        try:
            return await api.call("GET", "/version")
        finally:
            await api.close()

    app = web.Application()
    app.router.add_get("/version", echo)
    server = Server(app)
    await server.start_server(ssl=server_tls(tmp_path, key_identifiers=False))
    yield call
    await server.close()


def plugin(folder, script, **more):
    (folder / "plugin").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "plugin").chmod(0o755)
    return {"exec": {"apiVersion": VERSION, "command": "./plugin", "args": None, "env": None, **more}}


async def test_a_plugin_beside_the_kubeconfig_is_told_the_cluster(call, tmp_path):
    answer = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "t"}})
    script = f"printenv KUBERNETES_EXEC_INFO >{tmp_path}/told; echo '{answer}'"
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    headers = await call(plugin(tmp_path, script, provideClusterInfo=True), extensions=extensions)
    told = json.loads((tmp_path / "told").read_text())["spec"]
    assert (headers["Authorization"], told["interactive"]) == (["Bearer t"], False)
    assert (told["cluster"]["server"], told["cluster"]["config"]) == (
        f"https://{headers['Host'][0]}",
        {"audience": "a"},
    )
    assert (
        base64.b64decode(told["cluster"]["certificate-authority-data"]) == (tmp_path / "ca.pem").read_bytes()
    )


@pytest.mark.parametrize(
    ("script", "more", "words"),
    [
        ("echo log in first >&2; exit 3", {}, "exited with code 3: log in first"),
        ("echo '{}'", {}, "printed no ExecCredential"),
        (
            "",
            {"command": "./absent", "installHint": "Install it."},
            "cannot be run: No such file.*Install it.",
        ),
    ],
)
async def test_a_plugin_that_fails_says_why(call, tmp_path, script, more, words):
    with pytest.raises(UnavailableError, match=words):
        await call(plugin(tmp_path, script, **more))


async def test_empty_values_token_files_and_impersonation_mean_what_they_do_to_kubectl(call, tmp_path):
    (tmp_path / "token").write_text("from-file\n")
    user = {"token": "stale", "tokenFile": "token", "exec": None, "as": "ci", "as-groups": ["a", "b"]}
    headers = await call(user, **{"certificate-authority-data": "", "proxy-url": ""})
    said = [headers[name] for name in ("Authorization", "Impersonate-User", "Impersonate-Group")]
    assert said == [["Bearer from-file"], ["ci"], ["a", "b"]]


async def test_an_older_clusters_ca_is_taken_where_python_verifies_strictly(call, monkeypatch):
    create = ssl.create_default_context

    def as_in_python_3_13(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    assert (await call({"token": "t"}))["Authorization"] == ["Bearer t"]
    with pytest.raises(UnavailableError, match="certificate verify failed"):
        await call({"token": "t"}, **{"tls-server-name": "another.invalid"})
