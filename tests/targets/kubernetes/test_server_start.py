"""An API server that has just started forbids everything until it has read its roles."""

import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from runferry.errors import UnavailableError
from tests.support.kubernetes import config_of, job

pytestmark = pytest.mark.kubernetes  # for the time that its library takes to load


async def forbid(request):
    return web.json_response({"reason": "Forbidden", "message": "forbidden"}, status=403)


@pytest.fixture
def reserved():
    """Refuses connections until it listens, and no other process can take its port meanwhile."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
async def api(tmp_path, reserved):
    from runferry.targets.kubernetes.cluster.api import KubernetesApi

    kubeconfig = {
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{reserved.getsockname()[1]}"}}],
        "users": [{"name": "a", "user": {"token": "token"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    api = KubernetesApi(config_of(kubeconfig=tmp_path / "kubeconfig"))
    yield api
    await api.close()


@pytest.mark.parametrize(("action", "refusal"), [("create", "KubernetesError"), ("exec", "ExecFailedError")])
async def test_forbidden_is_no_refusal_just_after_the_server_was_gone(
    api, reserved, monkeypatch, action, refusal
):
    from runferry.targets.kubernetes.files.pod_exec import run_in

    async def failure():
        with pytest.raises(Exception) as caught:
            await (
                api.create(job("true")) if action == "create" else run_in(api, job("true"), "a", "release")
            )
        return caught.type

    assert await failure() is UnavailableError
    async with RawTestServer(forbid, socket_factory=lambda *_: reserved):
        assert await failure() is UnavailableError
        monkeypatch.setattr("runferry.targets.kubernetes.cluster.api.STARTING_SECONDS", 0)
        assert (await failure()).__name__ == refusal
