"""Writes a set-up and its keys. `init` never touches a file that exists, so it can be run again to complete one."""

import os
import pwd
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

import typer

from runferry.errors import InputError
from runferry.github.api import load_app_key
from runferry.model.common.files import read_text
from runferry.model.config.load import MAX_BYTES, load_config, parse_config
from runferry.model.config.sections import Config, KubernetesConfig
from runferry.model.config.toml_lines import with_first_item
from runferry.model.protocol.sealing import PrivateKey
from runferry.operator import places
from runferry.operator.app import registration_link
from runferry.operator.setup import keep_alive, texts
from runferry.operator.setup.choices import Choices
from runferry.operator.setup.keep_alive import Keeper
from runferry.trust.exposure import ACCEPT_RISK, SAFE_LAYOUTS, configured_access

NO_APP_YET = re.compile(r"^app_id = 0\b", re.MULTILINE)


@dataclass(frozen=True)
class Home:
    """Where the set-up goes, what keeps the daemon alive, and for a system unit, whose it is."""

    config_file: Path
    unit_dir: Path
    user: pwd.struct_passwd | None
    keeper: Keeper

    def make_folder(self, folder: Path) -> None:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
            self._hand_over(folder)

    def make_config_folder(self) -> None:
        """A system unit's stays root's: systemd reads from it as root, and would follow a planted link."""
        folder = self.config_file.parent
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
            if self.user:
                os.chown(folder, -1, self.user.pw_gid)
                folder.chmod(0o750)

    def write(self, path: Path, content: bytes, private: bool = True) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o644)
        except FileExistsError:
            typer.echo(f"Kept   {path}")
            return
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
        except OSError as error:
            path.unlink()  # or the next run would keep a key that is cut short
            raise InputError(f"Cannot write {path}: {error.strerror}") from None
        if private:
            self._hand_over(path)
        typer.echo(f"Wrote  {path}")

    def _hand_over(self, path: Path) -> None:
        if self.user:
            os.chown(path, self.user.pw_uid, self.user.pw_gid)


def system_user(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise InputError(
            f"There is no user {name}. Make one: useradd --system --create-home {name}"
        ) from None


def lacks_app(config_text: str) -> bool:
    return bool(NO_APP_YET.search(config_text))


def draft(config_text: str, path: Path) -> Config:
    """The config as it will read once the App's id is in. Raises InputError before anything is written."""
    try:
        return parse_config(NO_APP_YET.sub("app_id = 1", config_text), path)
    except InputError as error:
        if path.exists():
            raise
        # A line's number is of no use in a file that was never written.
        raise InputError(str(error).removeprefix(f"{path}:").partition(" ")[2]) from None


def install(home: Home, config: Config, config_text: str, choices: Choices) -> None:
    folder = home.config_file.parent
    if choices.app_key:
        load_app_key(choices.app_key)
    given = {
        texts.APP_KEY: choices.app_key,
        texts.SSH_KEY: choices.ssh_key,
        texts.KNOWN_HOSTS: choices.known_hosts,
    }
    copies = {name: path.read_bytes() for name, path in given.items() if path}
    for key in filter(None, (choices.app_key, choices.ssh_key)):
        if key.is_file() and key.stat().st_mode & 0o077:  # as a browser and scp leave it
            key.chmod(key.stat().st_mode & 0o700)
            typer.echo(f"Closed {key} to other users")
    home.make_config_folder()
    home.write(home.config_file, config_text.encode())
    home.write(folder / texts.SEALING_KEY, f"{PrivateKey.generate().to_text()}\n".encode())
    for name, content in copies.items():
        home.write(folder / name, content)
    home.write(folder / texts.ENVIRONMENT, texts.environment_text().encode())
    written = [str(config.state_dir), *_workspaces_here(config)]
    for path in written:
        home.make_folder(Path(path))
    if home.keeper is Keeper.SYSTEMD:
        unit = texts.unit_text(home.config_file, home.user.pw_name if home.user else None, written)
        home.write(home.unit_dir / places.UNIT, unit.encode(), private=False)
        return
    script = folder / keep_alive.SCRIPT
    home.write(script, keep_alive.script_text(home.config_file, config).encode())
    if _can_start(home, has_app=not lacks_app(config_text)):
        is_new = keep_alive.schedule(home.keeper, script, config)
        typer.echo(f"{'Added ' if is_new else 'Kept  '} its entry in your {home.keeper.program}")


def _can_start(home: Home, has_app: bool) -> bool:
    """Otherwise cron would start a daemon every minute only to see it fail."""
    config = load_config(home.config_file) if has_app else None
    return bool(config and config.github.private_key_file.exists() and not _lacking_consent(config))


def _lacking_consent(config: Config) -> list[str]:
    exposed = [name for name, section in config.targets.items() if configured_access(section).reaches_daemon]
    return [] if config.jobs_share_my_account else exposed


def _workspaces_here(config: Config) -> Iterator[str]:
    for target in config.targets.values():
        if not isinstance(target, KubernetesConfig) and target.workspace and not getattr(target, "ssh", None):
            yield target.workspace


def instructions(home: Home, config: Config, personal: bool, has_app: bool) -> Iterator[str]:
    folder = home.config_file.parent
    key = shlex.quote(str(folder / texts.APP_KEY))
    for name in _lacking_consent(config)[:1]:
        yield f"Jobs on {name} would run as the daemon's user, so it will not start.\n{SAFE_LAYOUTS}\n{ACCEPT_RISK}"
    if not has_app:
        yield _registration(config, personal)
        yield f'Put its "App ID" into {home.config_file}, as app_id.'
    if not (folder / texts.APP_KEY).exists():
        owner = f"-o {home.user.pw_name} " if home.user else ""
        command = f"install {owner}-m 600 FILE.pem {key} && rm FILE.pem"
        yield f'Press "Generate a private key" on its page, and put the file in place:\n{command}'
    yield f'Press "Install App" on its page, and choose {", ".join(config.repos)}.'
    yield "Check the set-up, and start the daemon:\n" + "\n".join(_commands(home, has_app))
    if config.targets:
        yield f"Commit this as ci/hello.yml:\n\n{_run_file(config)}"
    has_own_key = config.sealing_key_files and config.sealing_key_files[0].exists()  # a draft's does not
    sealing_key = config.sealing_key_files[0] if has_own_key else folder / texts.SEALING_KEY
    inputs = [f"public-key: {PrivateKey.load(sealing_key).public}"]
    inputs += [f"app-id: {config.github.app_id}"] if has_app else []
    workflow = texts.WORKFLOW.format(inputs=indent("\n".join(inputs), " " * 10))
    yield f"Commit this as .github/workflows/cluster.yml. OWNER is where you got runferry from:\n\n{workflow}"


def _registration(config: Config, personal: bool) -> str:
    owner = next(iter(config.repos), "OWNER").partition("/")[0]
    issues = any(policy.issues for section in config.repos.values() for policy in section.all_policies())
    link = registration_link(config.github.api_url, owner, personal, issues)
    other = "" if personal else f"\nIf {owner} is a person, leave out /organizations/{owner}."
    return f"Register the GitHub App. The form is filled in:\n{link}{other}"


def _commands(home: Home, has_app: bool) -> list[str]:
    usual = places.SYSTEM_CONFIG if home.user else places.user_config()
    config = [] if home.config_file == usual else ["--config", str(home.config_file)]
    doctor = ["runferry", "doctor", *config]
    if home.keeper is not Keeper.SYSTEMD:
        if _can_start(home, has_app):
            return [
                shlex.join(doctor),
                shlex.join(["runferry", "status", *config]) + "  # it starts by itself",
            ]
        return [shlex.join(["runferry", "init", "--keep-alive", home.keeper, *config]), shlex.join(doctor)]
    if home.user:
        return [shlex.join(["sudo", "-u", home.user.pw_name, *doctor]), "systemctl enable --now runferry"]
    return ["loginctl enable-linger", shlex.join(doctor), "systemctl --user enable --now runferry"]


def _run_file(config: Config) -> str:
    name, target = next(iter(config.targets.items()))
    image = "    image: busybox\n" if isinstance(target, KubernetesConfig) else ""
    return texts.RUN_FILE.format(target=name, image=image).rstrip()


def add_sealing_key(config_file: Path, config: Config) -> tuple[Path, PrivateKey]:
    """The key goes beside the config, and to the owner of the App's key, who is the daemon's user."""
    key = PrivateKey.generate()
    key_file = config_file.absolute().with_name(f"sealing-{key.id}.key")
    real_file = config_file.resolve()
    draft = real_file.with_name(f".{real_file.name}.{key.id}")
    text = with_first_item(
        read_text(real_file, str(config_file), MAX_BYTES), "sealing_key_files", key_file.name
    )
    app_key = config.github.private_key_file
    try:
        key.save(key_file)
        _copy_owner(app_key if app_key.exists() else real_file, key_file)
        draft.touch(0o600, exist_ok=False)
        draft.write_text(text, "utf-8")
        shutil.copymode(real_file, draft)
        _copy_owner(real_file, draft)
        draft.replace(real_file)
    except OSError as error:
        for path in filter(Path.exists, (key_file, draft)):
            path.unlink()
        raise InputError(
            f"Cannot write in {key_file.parent}: {error.strerror}. For a system unit, run this as root."
        ) from None
    return key_file, key


def _copy_owner(model: Path, path: Path) -> None:
    if os.geteuid() == 0:
        os.chown(path, model.stat().st_uid, model.stat().st_gid)
