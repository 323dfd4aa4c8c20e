"""An Enterprise Server with a private CA, which daemon and client can reach only through a proxy."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme

from runferry.sandbox.options import Options
from tests.support.github import new_sandbox, running, validated
from tests.support.waiting import until

HOST = "127.0.0.2"  # nothing listens there: only the proxy knows where the server is
LOG_IN_FIRST = b'HTTP/1.1 407 Log in\r\nProxy-Authenticate: Basic realm="site"\r\nConnection: close\r\n\r\n'
AUTHORITY = trustme.CA()


@pytest.fixture
def github():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert(HOST).configure_cert(tls)
    sandbox = new_sandbox(options=Options(enterprise=True))
    with validated(sandbox), running(sandbox, tls=tls, hostname=HOST):
        yield sandbox


@asynccontextmanager
async def proxy_to(github):
    """Tunnels to the sandbox alone, for callers that log in. Yields the variables that name it."""
    port = int(github.url.rpartition(":")[2])

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(f"CONNECT {HOST}:{port} ".encode()) or b"Basic Y2k6cHc=" not in head:
            writer.write(LOG_IN_FIRST)
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as server:
        address = f"http://ci:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield {"HTTPS_PROXY": address, "https_proxy": address, "NO_PROXY": "", "no_proxy": ""}


@pytest.mark.slow
async def test_a_pull_request_is_fetched_through_the_proxy(stack, github):
    AUTHORITY.cert_pem.write_to_path(stack.folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(stack.folder / "other.pem")
    stack.config["github"]["ca_file"] = "ca.pem"
    job = github.start_job(pull=github.open_pull(changes={"greeting": "from the pull request\n"}))
    async with proxy_to(github) as proxy:
        stack.env |= proxy | {"GIT_SSL_CAINFO": str(stack.folder / "other.pem")}
        run_file = "jobs: {a: {run: cat greeting}, b: {run: cat greeting, checkout: {submodules: true}}}"
        client = await stack.run(
            run_file, job=job, env=proxy | {"SSL_CERT_FILE": str(stack.folder / "ca.pem")}
        )
        stack.daemon.kill()
    assert client.code == 0, client.output
    assert client.log("a") == client.log("b") == "from the pull request\n"
    assert stack.check("runferry: ci").head_sha == job.run.head_sha


@pytest.mark.slow
async def test_a_daemon_that_lacks_the_ca_sends_nothing_and_says_why(stack, github):
    async with proxy_to(github) as proxy:
        stack.env |= proxy
        daemon = stack.spawn_daemon()
        await until(lambda: "certificate verify failed" in daemon.stderr)
        daemon.kill()
    assert not github.requests()
    assert "ci:pw" not in daemon.stderr
