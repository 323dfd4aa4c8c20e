"""Big logs, artifacts and reports, with a real `submit` and the lab's S3 server.

It needs about six times `--megabytes` of free disk.
"""

import asyncio
import hashlib
import re
import time
from itertools import pairwise

from bench.figures import main, show
from bench.rig import open_rig
from runferry.model.data.plan import TestsSpec
from runferry.results.reports.reading import ReportFile, read_reports
from tests.support.s3 import Bucket
from tests.support.waiting import until

MAX_GROWTH_MB, MAX_READ_SECONDS, MAX_DELAY_SECONDS = 100, 10, 1
QUIET_SECONDS = 15
BIG_FILES = """
    name: big
    jobs:
      big:
        artifacts: [model.bin, sums]
        run: |
          head -c {size} /dev/urandom > model.bin
          head -c $(({size} / 4 * 3)) /dev/urandom | base64 -w 199 | tee printed
          sha256sum model.bin printed > sums
          rm printed
"""
TICKER = "{name: ticker, jobs: {ticker: {run: 'while sleep 0.1; do date +tick=%s.%N; done'}}}"


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def big_files(rig, megabytes):
    await rig.run(BIG_FILES.format(size=1000))  # so that growth is not the loading of libraries
    before, began = rig.megabytes("VmRSS"), time.monotonic()
    client = await rig.submit(BIG_FILES.format(size=megabytes * 10**6)).ended(seconds=3600)
    seconds, growth = time.monotonic() - began, rig.megabytes("VmHWM") - before
    files = [client.out / "big/artifacts/model.bin", client.out / "big/log.txt"]
    written = (client.out / "big/artifacts/sums").read_text().split()[::2]
    equal = await asyncio.to_thread(list, map(sha256, files)) == written
    sizes = " and ".join(f"{path.stat().st_size / 1e6:,.0f} MB" for path in files)
    title = f"An artifact and a log of {sizes}"
    show(f"{title}: checksums that differ", int(not equal), "", 0, f"they arrived in {seconds:.0f} s")
    show(f"{title}: the daemon's growth", growth, "MB", MAX_GROWTH_MB, f"from {before:.0f}")


def write_report(path, cases):
    failure = f'<failure message="assert 1 == 2">{"tests/test_a.py:7: in test&#10;" * 30}</failure>'
    with path.open("w") as file:
        file.write('<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest">')
        for number in range(cases):
            name = f'classname="tests.test_a.Test{number % 100}" name="test_shape[float32-{number}]"'
            file.write(
                f'<testcase {name} time="0.{number % 997:03}">{failure * (number % 100 == 0)}</testcase>'
            )
        file.write("</testsuite></testsuites>")


def read_alone(report, cases):
    began = time.monotonic()
    total = read_reports([ReportFile(report.name, report)], TestsSpec()).report.counts.total
    seconds = time.monotonic() - began
    size = report.stat().st_size / 1e6
    assert total == cases
    show(f"Reading a report of {total:,} cases", seconds, "s", MAX_READ_SECONDS, f"{size:.0f} MB")


async def read_beside_a_tail(rig, report, cases):
    """A tail is at its oldest just before the next write to its check replaces it."""
    writes = []

    def note(check):
        if check.name.endswith("/ ticker") and (ticks := re.findall(r"tick=(\d+\.\d{9})", check.text or "")):
            writes.append((time.time(), float(ticks[-1])))

    def worst_age(start, end):
        return max(now - tick for (_, tick), (now, _) in pairwise(writes) if start <= now <= end)

    rig.github.check_listeners.append(note)
    ticker = rig.submit(TICKER, name="ticker.yml")
    await until(lambda: len(writes) > 1)
    quiet = time.time()
    await asyncio.sleep(QUIET_SECONDS)
    busy = time.time()
    client = await rig.run(f"{{name: report, jobs: {{a: {{run: cp {report} a.xml, tests: a.xml}}}}}}")
    seen = len(writes)
    await until(lambda: len(writes) > seen)
    usual, worst = worst_age(quiet, busy), worst_age(busy, time.time())
    ticker.popen.terminate()
    await ticker.ended()
    assert client.jobs["a"]["tests"]["total"] == cases
    note = f"at most {usual:.2f} s old before, and {worst:.2f} s meanwhile"
    show("Delay of another job's tail by that report", worst - usual, "s", MAX_DELAY_SECONDS, note)


async def measure(megabytes=1000, cases=200_000):
    bucket = Bucket()
    try:
        async with open_rig({"kind": "local"}) as rig:
            report = rig.folder / "report.xml"
            write_report(report, cases)
            read_alone(report, cases)
            bucket.serve(rig)
            await rig.start()
            await big_files(rig, megabytes)
            await read_beside_a_tail(rig, report, cases)
    finally:
        bucket.remove()


if __name__ == "__main__":
    main(measure)
