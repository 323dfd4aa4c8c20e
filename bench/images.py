"""How often many jobs pull one image, with real Apptainer. It needs the lab's `registry` and `tools`.

Each job unpacks the image, since the lab cannot mount one. So it needs `--jobs` times `--megabytes` of free disk.
"""

import asyncio
import json
import sys
import time

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import matrix, open_rig
from tests.support.lab import lab_env
from tests.support.registry import Images

COUNTING_APPTAINER = """\
#!/bin/sh
[ "$1" != pull ] || echo pull >>{folder}/pulls
PATH=$PATH:{tools} exec {tools}/apptainer "$@"
"""


async def measure(jobs=20, megabytes=500):
    registry = lab_env("registry")
    async with open_lab() as lab:
        folder = lab.open_folder("apptainer")
        (folder / "apptainer").write_text(
            COUNTING_APPTAINER.format(folder=folder, tools=lab_env("tools")["TOOLS_BIN"])
        )
        (folder / "apptainer").chmod(0o755)
        images = Images(*(registry[f"REGISTRY_{name}"] for name in ("HOST", "USER", "PASSWORD")), lab.folder)
        await asyncio.to_thread(images.push_runnable, "latest", megabytes * 10**6)
        setup = [f"export PATH={folder}:$PATH APPTAINER_NOHTTPS=1 APPTAINER_UNSQUASH=1"]
        target = lab.target(container_runtime="apptainer", setup=setup, registries=[images.host])
        job = matrix(jobs, image=f"{images.repository}:latest", run="test -f /filler")
        async with open_rig(target) as rig:
            rig.config["registries"] = {images.host: images.settings}
            rig.policy["images"] = [images.repository]
            await rig.start()
            for request, at_most in (("the first request", 1), ("the next request", 0)):
                (folder / "pulls").write_text("")
                (folder / "pulls").chmod(0o666)
                began = time.monotonic()
                client = await rig.submit(json.dumps({"jobs": {"test": job}})).ended(seconds=3600)
                if client.code:
                    sys.exit(client.output)
                pulls, took = len((folder / "pulls").read_text().split()), time.monotonic() - began
                title = f"Pulls of a {megabytes:,} MB image by the {jobs} jobs of {request}"
                show(title, pulls, "", at_most, f"the request took {took:.0f} s")


if __name__ == "__main__":
    main(measure)
