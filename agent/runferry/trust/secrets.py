"""Finds the values of a job's secrets when they are needed. The record holds only names and sealed text.

Everything here reads files: call it in a thread.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runferry.errors import InputError
from runferry.model.common.credentials import credentials_in
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Job, Request
from runferry.model.data.submission import Submission, refuse_workflow_token
from runferry.model.protocol.sealing import PrivateKey, open_contents, open_secrets
from runferry.targets.interface import Login

MAX_SECRET_BYTES = 64 * 1024


@dataclass(frozen=True)
class JobSecrets:
    """The secret values and registry logins that one attempt gets."""

    values: dict[str, str] = field(repr=False)  # the job's variables
    logins: list[Login]


def job_secrets(config: Config, request: Request, job: Job, target: str) -> JobSecrets:
    """Raises InputError when one that the job needs is missing, or is no longer granted."""
    source = SecretSource(config, request.intent.submission, request.origin)
    images = (job.choices[target].demand if job.choices else job.demand).images
    return JobSecrets(source.values(job.spec), source.logins(job.spec.on(target), images))


def known_secrets(config: Config, request: Request) -> tuple[list[str], dict[Path, str]]:
    """Every secret that any job of the request could know, since they share files.

    Returns those that it sent, and the operator's by their files. An unreadable one is empty.
    """
    policy = config.policy(request.origin)
    target_names = {name for job in request.jobs for name in job.spec.targets} & config.targets.keys()
    used = {name for job in request.jobs for name in job.spec.secrets}
    used |= {job.spec.credentials.password_secret for job in request.jobs if job.spec.credentials}
    names = used.union(policy.secrets if policy else ()) & config.secrets.keys()
    hosts = {host for name in target_names for host in config.targets[name].registries}
    files = [config.secrets[name].file for name in names]
    files += filter(None, (login.password_file for host, login in config.registries.items() if host in hosts))
    submission = request.intent.submission
    # A token in a var or in the run file was sealed on its way, and must not show in a log either.
    sent = credentials_in("\n".join([*submission.vars.values(), submission.files.get(submission.file, "")]))
    by_file = dict.fromkeys(files, "")
    with suppress(InputError):
        sent += _sent_secrets(config, submission, request.origin).values()
    for file in files:
        with suppress(InputError):
            by_file[file] = _read_secret(file, "a secret")
    return sent, by_file


class SecretSource:
    """The secrets open to one request: those that it sent, then those that the operator granted."""

    def __init__(self, config: Config, submission: Submission, origin: Origin) -> None:
        self._config = config
        self._origin = origin
        self._known = _sent_secrets(config, submission, origin)

    def values(self, spec: JobSpec) -> dict[str, str]:
        return {name: self._value(name, spec) for name in spec.secrets}

    def logins(self, spec: JobSpec, images: tuple[str, ...]) -> list[Login]:
        """One for each registry. The job's own takes the place of the operator's, which is for trusted jobs."""
        logins = {}
        target = self._config.targets.get(spec.target or "")
        for host in target.registries if target and self._origin.trusted else ():
            registry = self._config.registries.get(host)
            if registry and registry.username and registry.password_file:
                password = _read_secret(registry.password_file, f"the password for {host}")
                logins[host] = Login(host, registry.username, password)
        if credentials := spec.credentials:
            host = credentials.registry_for(spec, images)
            logins[host] = Login(host, credentials.username, self._value(credentials.password_secret, spec))
        return list(logins.values())

    def _value(self, name: str, spec: JobSpec) -> str:
        if name not in self._known:
            self._check_grant(name, spec)
            self._known[name] = _read_secret(self._config.secrets[name].file, f"the secret {name}")
        if "\0" in self._known[name]:
            raise InputError(f"secrets: {name} holds a NUL byte, which no variable can. Store it as base64")
        return self._known[name]

    def _check_grant(self, name: str, spec: JobSpec) -> None:
        if not self._origin.trusted:
            raise InputError(f"secrets: {name} is not given to an untrusted request ({spec.where})")
        policy = self._config.policy(self._origin)
        if not policy or name not in policy.secrets or name not in self._config.secrets:
            raise InputError(f"secrets: {name} is neither granted nor sent with the request ({spec.where})")


def with_contents(config: Config, submission: Submission, repository: str) -> Submission:
    """The submission with its files and vars, if those came sealed."""
    keys = _sealing_keys(config) if submission.sealed_contents else []
    return open_contents(keys, submission, repository)


def _sealing_keys(config: Config) -> list[PrivateKey]:
    return [PrivateKey.load(path) for path in config.sealing_key_files]


def _sent_secrets(config: Config, submission: Submission, origin: Origin) -> dict[str, str]:
    if submission.sealed_secrets is None:
        return {}
    secrets = open_secrets(_sealing_keys(config), submission, origin.repository.name, origin.sha)
    if submission.detach:
        refuse_workflow_token(secrets)
    if sum(len(value.encode()) for value in secrets.values()) > MAX_SECRET_BYTES:
        raise InputError(f"secrets: those sent with a request may hold {MAX_SECRET_BYTES} bytes in all")
    return secrets


def _read_secret(path: Path, what: str) -> str:
    """The file's text, less what an editor adds: a BOM, CRLF and white space at the end."""
    try:
        if path.stat().st_size > MAX_SECRET_BYTES:
            raise InputError(f"The operator's file for {what} is larger than {MAX_SECRET_BYTES} bytes")
        return path.read_text("utf-8-sig").rstrip()
    except OSError as error:
        raise InputError(f"The operator's file for {what} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"The operator's file for {what} is not UTF-8 text") from None
