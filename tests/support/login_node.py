"""Runs `runferry` as if on a login node of its own: under another host name, and with locks that no other sees.

python login_node.py HOST HEARTBEAT_SECONDS ARGUMENTS...
"""

import fcntl
import socket
import sys

from runferry.store import control


def program(host, heartbeat_seconds=control.HEARTBEAT_SECONDS):
    """For `Stack.spawn_daemon`."""
    return (sys.executable, "-P", __file__, host, str(heartbeat_seconds))


if __name__ == "__main__":
    host, control.HEARTBEAT_SECONDS = sys.argv.pop(1), float(sys.argv.pop(1))
    socket.gethostname = lambda: host
    fcntl.flock = lambda *_: None
    from runferry.cli.main import main  # only now, since modules copy the heartbeat when they are imported

    main()
