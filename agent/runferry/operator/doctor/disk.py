"""How much room the state folder and the workspaces take, by part."""

import re
from shlex import quote

from runferry.targets.hosts.interface import Host
from runferry.targets.interface import Diagnosis

MEASURE_SECONDS = 30  # a parallel file system may need hours
TIMED_OUT = 124


async def measure(host: Host, folder: str) -> Diagnosis:
    script = f"cd {quote(folder)} && timeout {MEASURE_SECONDS} du -sk -- *"
    result = await host.run(script)  # `du` complains of files that a job removes meanwhile
    parts = {name: int(size) / 1024 for size, name in re.findall(r"^(\d+)\t(.+)$", result.text, re.MULTILINE)}
    largest = sorted((name for name in parts if parts[name] >= 0.1), key=lambda name: -parts[name])
    detail = f"{folder} holds {'at least ' * (result.code == TIMED_OUT)}{sum(parts.values()):,.1f} MB"
    detail += ": " * bool(largest) + ", ".join(f"{name} {parts[name]:,.1f} MB" for name in largest)
    if result.code == TIMED_OUT:
        detail += f". The rest could not be measured in {MEASURE_SECONDS} s"
    return Diagnosis("disk use", "ok", detail)
