"""A running sandbox whose traffic, from any process, must match GitHub's published API."""

import asyncio
import os
import secrets
import threading
import warnings
from contextlib import AsyncExitStack, contextmanager
from functools import cache

import jwt
import pytest

from runferry.github import api
from runferry.sandbox.core import Sandbox
from runferry.sandbox.server import serve
from runferry.sandbox.world import generate_key
from tests.support import descriptions
from tests.support.contract import Contract
from tests.support.faults import OrderedFaults

NOT_VALIDATED = "Left out: validation against GitHub's published API, which needs npm to fetch it"


@cache
def keys():
    """RSA keys take a tenth of a second each, so all sandboxes of a process share these."""
    return {"app_key": generate_key(), "oidc_key": generate_key()}


def new_sandbox(**settings):
    """A sandbox with the public repository sandbox/repo, and no server."""
    sandbox = Sandbox(**keys() | settings)
    sandbox.faults = OrderedFaults()
    sandbox.add_repository("sandbox/repo")
    return sandbox


def app_jwt(sandbox, **altered):
    now = int(sandbox.now())
    claims = {"iss": str(sandbox.app_id), "iat": now - 60, "exp": now + 540}
    return jwt.encode(claims | altered, sandbox.app_key, "RS256")


@contextmanager
def running(sandbox, **server_settings):
    """Serves on a thread of its own, so that a test may block."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    loop.run_until_complete(stack.enter_async_context(serve(sandbox, **server_settings)))
    thread = threading.Thread(target=loop.run_forever, name="sandbox", daemon=True)
    thread.start()
    try:
        yield sandbox
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(timeout=30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def validated(sandbox):
    """Fails at the end if traffic did not match. The contract is `sandbox.contract` meanwhile."""
    sandbox.contract = Contract(sandbox)
    yield sandbox
    if descriptions.load() is None:
        assert not os.environ.get("CI"), NOT_VALIDATED
        warnings.warn(NOT_VALIDATED, stacklevel=1)
    elif mismatches := sandbox.contract.mismatches():
        pytest.fail("\n".join(["Traffic does not match GitHub's published API:", *mismatches[:20]]), False)


@pytest.fixture
def github(monkeypatch):
    monkeypatch.setattr(api, "YOUNG_SECONDS", 0)  # or each true 404 would take that long, in real time
    app_id = secrets.randbelow(2**31 - 1) + 1  # its own, so that tests do not sweep each other's jobs
    with validated(new_sandbox(app_id=app_id)) as sandbox, running(sandbox):
        yield sandbox
