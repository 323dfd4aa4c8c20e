"""The real client against the sandbox on virtual time, with the daemon's part played by the test."""

import asyncio
import inspect
import json
import selectors
from contextlib import asynccontextmanager

import aiohttp

from runferry.client.api import CallerApi
from runferry.client.caller import find_caller
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.client.request.compose import Order
from runferry.client.session import Session, Surroundings
from runferry.errors import UnavailableError
from runferry.github.transport import API_HEADERS, Response
from runferry.model.protocol.payload import read_payload
from runferry.model.protocol.reply import Tail, encode_reply, page_name
from tests.support.github import app_jwt, new_sandbox
from tests.support.replies import a_job, a_request

EPOCH = 1_800_000_000
RUN_FILE = "jobs:\n  a:\n    run: echo hello\n"


class SkippingSelector(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.time += timeout
        assert self.time < 5 * 3600, "it does not end"
        return []


def on_virtual_time(coroutine):
    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.time
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(coroutine)


def now():
    return EPOCH + asyncio.get_running_loop().time()


class Wire:
    def __init__(self, github):
        self.github = github

    async def send(self, method, url, headers, body=None):
        try:
            return Response(*await self.github.handle(method, url, API_HEADERS | headers, body))
        except ConnectionResetError:
            raise UnavailableError("Cannot reach GitHub") from None


class Recorded(View):
    def __init__(self):
        super().__init__()
        self.lines = {}  # text -> when it was shown
        self.text = ""

    def write(self, text):
        self.lines |= dict.fromkeys(text.split("\n"), now())
        self.text += text + "\n"


class Client:
    def __init__(self, github, folder, env):
        self.github, self.folder = github, folder
        self.view = Recorded()
        env = env | {"XDG_CACHE_HOME": str(folder / "cache"), "GITHUB_OUTPUT": str(folder / "outputs")}
        self.around = Surroundings(env, self.view, OutFolder(folder / "out"))
        (folder / "ci.yml").write_text(RUN_FILE)

    @asynccontextmanager
    async def session(self):
        api = CallerApi(find_caller(self.around.env, None), Wire(self.github), now, self.view.say)
        async with aiohttp.ClientSession() as storage:
            yield Session(api, storage, self.around)

    def submit(self, **order):
        async def run():
            async with self.session() as session:
                return await session.submit(Order("ci.yml", self.folder, **order))

        return asyncio.create_task(run())

    async def wait(self, request):
        async with self.session() as session:
            return await session.wait(request, "runferry")

    @property
    def result(self):
        return json.loads(self.around.out.result_file.read_text())


class Play:
    """One repository. Make it inside the loop."""

    def __init__(self, folder, github=None):
        self.github = github or new_sandbox(now=now)
        self.folder = folder
        self.taken = set()
        self.clients = 0

    def client(self, env=None, **more):
        self.clients += 1
        folder = self.folder / f"client-{self.clients}"
        folder.mkdir()
        return Client(self.github, folder, (env or self.github.start_job().env) | more)

    async def call(self, token, method, path, body=None):
        headers = {"Authorization": f"Bearer {token}"}
        content = json.dumps(body).encode() if body else None
        response = await Wire(self.github).send(method, self.github.api_url + path, headers, content)
        assert response.status < 300, response.message
        return response.json()

    async def next_request(self, token=None):
        while not (new := [each for each in self.github.deployments() if each.id not in self.taken]):
            await asyncio.sleep(0.1)
        self.taken.add(new[0].id)
        return Daemon(self, new[0], token)

    async def accept(self):
        daemon = await self.next_request()
        await daemon.accept()
        return daemon


class Daemon:
    """Writes what the daemon would write of one request."""

    def __init__(self, play, deployment, token):
        self.play, self.deployment = play, deployment
        self.envelope = read_payload(deployment.payload)
        self.id = self.envelope.submission.id
        self.check = None
        self.fixed_token = token
        self.token, self.renew_at = None, 0

    async def call(self, method, path, body):
        github = self.play.github
        if github.now() >= self.renew_at:
            address = f"/app/installations/{github.installation().id}/access_tokens"
            self.token = (await self.play.call(app_jwt(github), "POST", address))["token"]
            self.renew_at = github.now() + 1800
        return await self.play.call(
            self.fixed_token or self.token, method, f"/repos/sandbox/repo{path}", body
        )

    async def create_check(self, name="runferry: ci", **fields):
        body = {"name": name, "head_sha": self.deployment.sha, "external_id": self.id} | fields
        return await self.call("POST", "/check-runs", body)

    async def status(self, state, **fields):
        link = {"log_url": self.check["html_url"]} if self.check else {}
        body = {"state": state, "auto_inactive": False} | link | fields
        await self.call("POST", f"/deployments/{self.deployment.id}/statuses", body)

    async def accept(self, **fields):
        self.check = await self.create_check(**fields)
        await self.status("in_progress")

    async def write(self, text, conclusion=None):
        body = {"output": {"title": "The title", "summary": "", "text": text}}
        body |= {"conclusion": conclusion} if conclusion else {}
        await self.call("PATCH", f"/check-runs/{self.check['id']}", body)

    async def show(self, jobs, tails=None, conclusion=None, **fields):
        request = a_request(jobs, conclusion, self.envelope.submission, **fields)
        tails = {f"id-{name}": Tail(*tail) for name, tail in (tails or {}).items()}
        first, *further = encode_reply(request, tails, 200)
        for number, text in enumerate(further, start=2):
            output = {"title": "", "summary": "", "text": text}
            await self.create_check(page_name("runferry: ci", number), output=output)
        await self.write(first, conclusion)

    async def end(self, conclusion="success", jobs=None, tails=None, **fields):
        await self.show(jobs or [a_job("a", conclusion)], tails, conclusion, **fields)
        await self.status("success" if conclusion == "success" else "failure")

    @property
    def withdrawn(self):
        return any(status.state == "inactive" for status in self.deployment.statuses)


def played(test):
    """Runs an async test on virtual time. Its first argument is a `Play`."""

    def run(tmp_path, **arguments):
        async def main():
            await test(Play(tmp_path), **arguments)

        on_virtual_time(main())

    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *others])
    run.__name__ = test.__name__
    return run
