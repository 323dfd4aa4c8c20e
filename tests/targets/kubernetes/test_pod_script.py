"""pod.sh with this machine's shells and GNU tools, as in most real images. The lab's pods have only busybox."""

import shutil
import signal
import subprocess
from importlib.resources import files

import pytest

from runferry.errors import UnavailableError
from runferry.targets.kubernetes.files.fetched import FetchedFiles, choose_files, receive
from runferry.targets.kubernetes.globs import expression_of
from runferry.trust.masking import Masker
from tests.support.kubernetes import spec_of
from tests.support.slurm import pack
from tests.support.waiting import until


class Pod:
    def __init__(self, shell, folder):
        self.shell, self.folder = shell, folder.resolve()
        for name in ("workspace", "state", "scripts"):
            (folder / name).mkdir()
        text = files("runferry.targets.kubernetes.rendering").joinpath("pod.sh").read_text()
        (folder / "pod.sh").write_text(
            text.replace("/runferry/", f"{self.folder}/").replace("sleep 1", "sleep 0.05")
        )

    def start(self, *arguments):
        return subprocess.Popen(
            [self.shell, self.folder / "pod.sh", *map(str, arguments)],
            cwd=self.folder / "workspace",
            env={"PATH": "/usr/bin:/bin", "RUNFERRY_NODE_RANK": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # as in a container: the script signals its whole process group
        )

    def call(self, *arguments, data=b""):
        with self.start(*arguments) as process:
            process.stdin.write(data)
            process.stdin.flush()  # and left open, as over the websocket
            return process.stdout.read(), process.wait()

    def set_script(self, text):
        (self.folder / "scripts/run").write_text(text)


@pytest.fixture(params=["dash", "bash"])
def pod(request, tmp_path):
    return Pod(shutil.which(request.param) or pytest.skip(f"no {request.param}"), tmp_path)


# A task that starts after the other has failed misses the signal, and here no container's end would kill it.
ONE_FAILS = """
    [ $RUNFERRY_RANK = 3 ] || { : >started; exec sleep 600; }
    until [ -e started ]; do sleep 0.05; done; exit 7
"""


@pytest.mark.parametrize(
    ("script", "code"),
    [("true", 0), ("false | true; exit 0", 1), (ONE_FAILS, 7)],
    ids=["none", "pipe", "one"],
)
def test_tasks_end_with_the_first_failure(pod, script, code):
    pod.set_script(script)
    assert pod.call("run_tasks", 2)[1] == code
    assert (pod.folder / "state/ended").exists()


@pytest.mark.parametrize("trap", ["exit 0", ""], ids=["exits 0", "ignores it"])
def test_a_deleted_pod_never_exits_0(pod, trap):
    pod.set_script(f"trap '{trap}' TERM; echo up; while [ ! -e ../state/ended ]; do sleep 0.05; done")
    with pod.start("run_tasks", 1) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143


async def test_only_the_latest_feed_starts_the_job_and_none_unpacks_after_that(pod, tmp_path):
    source = pack(tmp_path / "source.tar.gz", {"a.txt": "source"}).read_bytes()
    state, unpacked = pod.folder / "state", pod.folder / "workspace/a.txt"

    def is_feeder(process):
        return (state / "feeder").exists() and (state / "feeder").read_text() == f"{process.pid}\n"

    with pod.start("take_source", len(source)) as earlier:
        await until(lambda: is_feeder(earlier))
        with pod.start("take_source", len(source)) as later:
            await until(lambda: is_feeder(later))
            earlier.communicate(source)
            assert (earlier.returncode, (state / "fed").exists()) == (137, False)
            later.communicate(source)
            assert (later.returncode, (state / "fed").exists()) == (0, True)

    unpacked.write_text("the job's")
    assert pod.call("take_source", len(source)) == (b"", 0)
    assert unpacked.read_text() == "the job's"


async def test_source_in_and_written_files_out(pod, tmp_path):
    source = pack(tmp_path / "source.tar.gz", {"out/old.txt": "old\n"}).read_bytes()
    assert pod.call("take_source", len(source), data=source) == (b"", 0)
    written = {"out/a b é.txt": b"one\ntwo", "out/back\\slash.txt": b"three\n", "out/empty.txt": b""}
    for name, data in written.items():
        (pod.folder / "workspace" / name).write_bytes(data)

    follow = (expression_of(["out/a*.txt", "out/old.txt"]), "./out")
    assert pod.call("follow", "lines", *follow)[0].decode() == "[out/a b é.txt] one\n"
    assert pod.call("follow", "all", *follow)[0].decode() == "[out/a b é.txt] two\n"

    paths, passed_over = choose_files(
        pod.call("list_written", "./out")[0], spec_of(run="true", artifacts="out")
    )
    names = "".join(f"./{path}\0" for path in [*paths, "vanished"]).encode()
    archive, code = pod.call("pack_files", len(names), data=names)
    fetched, collected = FetchedFiles(tmp_path / "fetched"), {}
    masker = Masker(["three"])
    places = await receive(fetched.begin(0), masker, lambda write: write(archive))
    fetched.finish(0, "uid", places, passed_over, masker)
    assert not any(b"three" in path.read_bytes() for path in (tmp_path / "fetched").iterdir())

    async def sink(name, content):
        collected[name] = b"".join([chunk async for chunk in content])

    assert await fetched.collect(1, ["**"], sink) == []
    assert (collected, code) == (written | {"out/back\\slash.txt": b"***\n"}, 0)
    with pytest.raises(UnavailableError, match="arrived broken"):
        await receive(fetched.begin(0), masker, lambda write: write(archive[:514]))
    assert fetched.missing(1) == ["The files of node 0 are missing: its pod ended before they were fetched"]
