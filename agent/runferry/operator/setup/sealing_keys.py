"""Adds a sealing key to a config, and leaves the rest of the file as the operator wrote it."""

import os
import shutil
from pathlib import Path

from runferry.errors import InputError
from runferry.model.common.text_files import read_text
from runferry.model.config.load import MAX_BYTES
from runferry.model.config.sections import Config
from runferry.model.config.toml_lines import with_first_item
from runferry.model.protocol.sealing import PrivateKey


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
