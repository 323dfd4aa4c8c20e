import pytest

from runferry.github.api import Api
from runferry.github.transport import open_transport
from runferry.model.config.sections import Config
from runferry.model.data.origin import Repository
from runferry.trust.admission import Admission
from tests.support.forks import QUARANTINE
from tests.support.posting import post, post_from, signed, submission, unsigned


class Gate:
    """Admission against the sandbox, with a policy, a clock and a pinning hook that a test can change."""

    def __init__(self, github, transport, folder):
        self.github, self.folder = github, folder
        self.policy, self.sections, self.pinned, self.later = {}, {}, {}, 0
        api = Api(self.config().github, github.app_key, transport, github.now)
        self.admission = Admission(self.config(), api, lambda: github.now() + self.later, self.pin)

    def config(self):
        github = {"app_id": self.github.app_id, "private_key_file": "app.pem", "api_url": self.github.api_url}
        targets = {"dgx": {"kind": "slurm", "workspace": "/nfs"}, "quarantine": QUARANTINE}
        repos = {"Sandbox/*": {"targets": ["dgx"], **self.policy}}
        return Config(
            state_dir=self.folder, github=github, repos=repos, **{"targets": targets} | self.sections
        )

    async def pin(self, submission, settings, origin):
        return self.pinned

    async def admit(self, deployment):
        repo = self.github.repo
        repository = Repository(id=repo.id, name=repo.full_name, installation=self.github.installation().id)
        self.admission._config = self.config()  # the same one, since it remembers the issuer's keys
        return await self.admission.admit(repository, deployment)

    def posted(self, job=None, request=None):
        job = job or self.github.start_job()
        return post_from(job, signed(job, request or submission(self.github)))

    def posted_by_person(self, ref, request=None):
        self.policy["events"] = ["manual"]
        token = self.github.add_person("ada").token
        return post(self.github, self.github.repo, token, ref, unsigned(request or submission(self.github)))


@pytest.fixture
async def gate(github, tmp_path):
    async with open_transport() as transport:
        yield Gate(github, transport, tmp_path)
