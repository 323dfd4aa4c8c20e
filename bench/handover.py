"""A large artifact from one job to the next, without storage, on a local target.

It needs about six times `--megabytes` of free disk.
"""

import time

from bench.figures import main, show
from bench.rig import open_rig

MAX_GROWTH_MB = 100
RUN_FILE = """
    name: handover
    jobs:
      build:
        run: head -c {size} /dev/urandom >model.bin && sha256sum model.bin >sums
        artifacts: [model.bin, sums]
      test:
        needs: build
        download: build
        run: sha256sum -c sums
"""


async def measure(megabytes=1000):
    async with open_rig({"kind": "local"}) as rig:
        await rig.run(RUN_FILE.format(size=1000))  # so that growth is not the loading of libraries
        before, began = rig.megabytes("VmRSS"), time.monotonic()
        client = await rig.submit(RUN_FILE.format(size=megabytes * 10**6)).ended(seconds=3600)
        seconds, growth = time.monotonic() - began, rig.megabytes("VmHWM") - before
        title = f"Handing over {megabytes:,} MB"
        differs = int(client.code != 0 or "model.bin: OK" not in client.log("test"))
        show(f"{title}: checksums that differ", differs, "", 0, f"both jobs took {seconds:.0f} s")
        show(f"{title}: the daemon's growth", growth, "MB", MAX_GROWTH_MB, f"from {before:.0f}")


if __name__ == "__main__":
    main(measure)
