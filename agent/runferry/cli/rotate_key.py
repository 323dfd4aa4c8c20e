"""`runferry rotate-key`."""

import os

from runferry.cli.options import OperatorConfig
from runferry.model.config.load import load_config
from runferry.operator.ordering import reload_daemon, require_same_version
from runferry.operator.places import find_config
from runferry.operator.setup.installing import add_sealing_key
from runferry.store.control import Control


def command(config: OperatorConfig = None) -> None:
    """Make a new sealing key, put it first in the config, and reload the daemon. The old keys keep working.

    For a system unit, run it as root, who owns the config's folder.

    Example: runferry rotate-key
    """
    config_file = find_config(config)
    settings = load_config(config_file)
    require_same_version(settings.state_dir)
    key_file, key = add_sealing_key(config_file, settings)
    print(f"Wrote {key_file}, and put it first in sealing_key_files.", flush=True)
    if settings.state_dir.exists() and settings.state_dir.stat().st_uid != os.geteuid():
        print("The daemon is another user's, so reload it first: systemctl reload runferry")
    elif Control(settings.state_dir).running_daemon():
        reload_daemon(settings.state_dir)
        print("The daemon has reloaded.")
    print(f"Give the workflows the new key:\n\n    public-key: {key.public}\n")
    if settings.sealing_key_files:
        print(
            "Once no workflow or open request uses an old key, remove it from the list and delete its file."
        )
