"""Writes the index of a conda channel, in which `trainer` needs version 2 of `arrays`."""

import json
from pathlib import Path

packages = {
    f"{name}-{version}-0.tar.bz2": {
        "name": name,
        "version": version,
        "build": "0",
        "build_number": 0,
        "depends": needs,
    }
    for name, version, needs in [("arrays", "1", []), ("arrays", "2", []), ("trainer", "1", ["arrays 2"])]
}
for platform in ("noarch", "linux-64"):
    Path("channel", platform).mkdir(parents=True)
    index = {"info": {"subdir": platform}, "packages": packages if platform == "noarch" else {}}
    Path("channel", platform, "repodata.json").write_text(json.dumps(index))
