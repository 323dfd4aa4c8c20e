"""A daemon's config for a sandbox, made so that a trial cannot change what a live daemon looks after."""

import os
from collections.abc import Iterable
from pathlib import Path

from runferry.model.config.policy import RepoConfig
from runferry.model.config.sections import Config, DestinationConfig, GitHubConfig, LocalConfig
from runferry.model.protocol.sealing import PrivateKey
from runferry.sandbox.core import Sandbox

REPOSITORY = "sandbox/repo"
APP_KEY, SEALING_KEY = "sandbox-app.pem", "sandbox-sealing.key"
STATE, PUBLISHED = "sandbox-state", "sandbox-published"


def make_config(
    sandbox: Sandbox,
    folder: Path,
    base: Config | None,
    *,
    local_targets: Iterable[str] = ("local",),
    destinations: Iterable[str] = (),
    s3_prefixes: Iterable[str] = (),
) -> tuple[Config, str]:
    """Writes fresh keys into the folder, and returns the config and the public sealing key.

    It has `base`'s targets and storage, or else local targets. Each destination becomes a folder
    here, and no image may be promoted.
    """
    folder = folder.absolute()
    sealing_key = PrivateKey.generate()
    write_private(folder / APP_KEY, sandbox.app_key_pem)
    write_private(folder / SEALING_KEY, sealing_key.to_text() + "\n")
    github = GitHubConfig(app_id=sandbox.app_id, private_key_file=folder / APP_KEY, api_url=sandbox.api_url)
    targets = dict.fromkeys(local_targets, LocalConfig(kind="local"))
    base = base or Config(state_dir=folder, github=github, targets={**targets})
    places = {
        name: DestinationConfig(path=str(folder / PUBLISHED / name))
        for name in (*base.destinations, *destinations)
    }
    policy = RepoConfig(
        targets=tuple(base.targets),
        s3_prefixes=(*s3_prefixes, *([f"s3://{base.storage.bucket}"] if base.storage else [])),
        publish=tuple(places),
        login_node=True,
        badges=True,
        issues=True,
        bisect=True,
    )
    config = Config(
        state_dir=folder / STATE,
        github=github,
        sealing_key_files=(folder / SEALING_KEY,),
        jobs_share_my_account=True,  # these keys open nothing but the sandbox
        time_zone=base.time_zone,
        repos={REPOSITORY: policy},
        targets=base.targets,
        storage=base.storage,
        registries=base.registries,
        destinations=places,
    )
    return config, sealing_key.public


def write_private(path: Path, text: str) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)
