"""How much a second request of a large repository fetches from GitHub, and how long each waits for its source."""

import os

from bench.figures import main, show
from bench.rig import open_rig, time_of
from runferry.sandbox.http.wire import LargeResponse

FILE_BYTES = 500_000


def size_of(response):
    return (
        os.fstat(response.file.fileno()).st_size
        if isinstance(response, LargeResponse)
        else len(response.body)
    )


async def measure(megabytes=200):
    async with open_rig({"kind": "local"}) as rig:
        repo, size, sent = rig.github.repo, megabytes * 10**6, []
        rig.github.observers.append(lambda _, response: sent.append(size_of(response)))
        repo.commit({f"data/{number}": os.urandom(FILE_BYTES) for number in range(size // FILE_BYTES)})
        await rig.start()
        for count, name in enumerate(("First", "Second"), start=1):
            repo.commit({"changed": name})
            sent.clear()
            posted = await rig.post(name, {"job": {"run": f"test -d .git && grep {name} changed"}})
            await rig.logged("job.finished", count)
            assert rig.events("job.finished")[-1]["conclusion"] == "success", rig.events("job.finished")
            waited = time_of(rig.events("job.submitted")[-1]) - posted.deployment.created_at
            share, note = 100 * sum(sent) / size, f"{sum(sent):,} bytes"
            show(f"{name} request of {megabytes} MB, fetched", share, "%", 5 if count == 2 else None, note)
            show(f"{name} request of {megabytes} MB, until its job is submitted", waited, "s")


if __name__ == "__main__":
    main(measure)
