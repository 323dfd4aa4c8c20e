"""`runferry reload`."""

from runferry.cli.options import OperatorConfig
from runferry.operator.ordering import reload_daemon
from runferry.operator.places import load_config_in_use


def command(config: OperatorConfig = None) -> None:
    """Make the daemon read its config again, and say whether it took it. Jobs are not disturbed.

    It works from any host that shares the state folder. Exit codes: 0 the new config is in use, 2 it was
    rejected and the old one stays, 3 the daemon is not running or did not answer.

    Example: runferry reload
    """
    reload_daemon(load_config_in_use(config, warn=False).state_dir)
    print("The new config is in use.")
