"""pod.sh with this machine's shells and GNU tools, as in most real images. The lab's pods have only busybox."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from importlib.resources import files

import pytest

from runferry.errors import UnavailableError
from runferry.github.transport import open_transport
from runferry.model.common.globs import Globs, as_expressions
from runferry.sandbox.commits import File
from runferry.targets.kubernetes.files.fetched import FetchedFiles, Receipt, choose_files, links_in, receive
from runferry.targets.kubernetes.files.indexes import dated_indexes
from runferry.targets.kubernetes.logs.streams import _NOTE
from runferry.targets.kubernetes.rendering.run_job import pod_script
from runferry.trust.masking import Masker
from tests.support.checkout import git
from tests.support.kubernetes import spec_of
from tests.support.slurm import make_spec, pack
from tests.support.sources import SourceSite
from tests.support.waiting import until

ROOM = 1 << 40


class Pod:
    def __init__(self, shell, folder):
        self.shell, self.folder = shell, folder.resolve()
        for name in ("workspace", "state", "scripts"):
            (folder / name).mkdir()
        text = pod_script(make_spec("true"))
        shutil.copy(files("runferry.targets") / "on_error.sh", folder / "scripts")
        (folder / "pod.sh").write_text(
            text.replace("/runferry/", f"{self.folder}/")
            .replace("sleep 1", "sleep 0.05")
            .replace("most_followed=1024", "most_followed=3")
        )

    def start(self, *arguments, stderr=None, **env):
        return subprocess.Popen(
            [self.shell, self.folder / "pod.sh", *map(str, arguments)],
            cwd=self.folder / "workspace",
            env={"PATH": "/usr/bin:/bin", "RUNFERRY_NODE_RANK": "1"} | env,
            stderr=stderr,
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
    assert pod.call("run_tasks", 2, "unlimited")[1] == code
    assert (pod.folder / "state/ended").exists()


def test_the_failed_command_and_rank_are_named_and_an_images_bash_env_still_counts(pod):
    (pod.folder / "image.sh").write_text("from_image=yes")
    pod.set_script(
        'echo "$from_image $PYTHONUNBUFFERED ${BASH_ENV##*/}"\nset +e; false; set -e\nfalse | cat\n'
    )
    env = {"BASH_ENV": str(pod.folder / "image.sh"), "RUNFERRY_NODES": "2"}
    with pod.start("run_tasks", 1, "unlimited", stderr=subprocess.STDOUT, **env) as process:
        assert process.stdout.read().decode().splitlines()[:3] == [
            "yes 1 image.sh",
            "runferry: line 3 failed with code 1: false | cat",
            "runferry: rank 1 exited with code 1",
        ]


def test_a_task_gets_the_jobs_variables_whatever_their_names(pod):
    """The job's `env` is that of the container, and so that of pod.sh too."""
    names = set(re.findall(r"\b(?!rf_)([a-z][a-z_]*)=", pod_script(make_spec("true")))) | {"task", "state"}
    pod.set_script("env")
    with pod.start("run_tasks", 1, "unlimited", **dict.fromkeys(names, "own")) as process:
        assert {f"{name}=own" for name in names} - set(process.stdout.read().decode().splitlines()) == set()


def test_a_task_can_interrupt_its_own_programs(pod):
    """A shell ignores SIGINT in what it puts in the background, and every program below inherits that."""
    pod.set_script("sh -c 'kill -INT $$' || echo $?")
    assert pod.call("run_tasks", 1, "unlimited") == (b"130\n", 0)


@pytest.mark.parametrize("trap", ["exit 0", ""], ids=["exits 0", "ignores it"])
def test_a_deleted_pod_never_exits_0(pod, trap):
    pod.set_script(f"trap '{trap}' TERM; echo up; while [ ! -e ../state/ended ]; do sleep 0.05; done")
    with pod.start("run_tasks", 1, "unlimited") as process:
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


@pytest.mark.slow
@pytest.mark.parametrize("has_git", [True, False])
async def test_a_checkout_is_clean_whether_or_not_the_helper_has_git(pod, github, tmp_path, has_git):
    lib = github.add_repository("sandbox/lib", {"lib.txt": "x"})
    modules = '[submodule "lib"]\npath = lib\nurl = ../lib.git\n'
    github.repo.commit({".gitmodules": modules, "lib": File.submodule(lib.sha), "link": File.symlink("lib")})
    async with open_transport() as transport:
        site = SourceSite(github, transport, tmp_path / "daemon")
        earlier, source = [await site.source(submodules=True) for _ in range(2)]
        for each in (earlier, source):
            await each.make_archives()
    paths, work = source.paths, pod.folder / "workspace"
    assert paths.archive.samefile(earlier.paths.archive)
    if not has_git:
        (pod.folder / "pod.sh").write_text("git() { return 127; }\n" + (pod.folder / "pod.sh").read_text())

    def send(function, data, *options):
        printed, code = pod.call(function, len(data), *options, data=data)
        assert code == 0
        return printed

    assert bool(send("take_repository", paths.archive.read_bytes())) != has_git
    if not has_git:
        send("unpack", paths.files.read_bytes())
        send("take_indexes", dated_indexes(paths.indexes, 86400), "197001020000.00")
    send("take_source", b"", "shared")
    for folder in (work, work / "lib"):
        assert git(folder, "diff-index", "HEAD") == ""
    (work / "lib/lib.txt").write_text("y")
    assert git(work / "lib", "diff", "--name-only") == "lib.txt"


def test_links_in_the_workspace_are_followed_and_named_but_no_report_counts_twice(pod, tmp_path):
    work = pod.folder / "workspace"
    (work / "out/lib").mkdir(parents=True)
    (work / "out/old").symlink_to("nowhere")
    pod.call("take_source", 0)
    (work / "out/lib/a.so.1").write_text("elf")
    (work / "out/lib/r.xml").write_text("report")
    for name, target in {"lib/a.so": "a.so.1", "lib64": "lib", "outside": tmp_path.parent}.items():
        (work / "out" / name).symlink_to(target)
    listings = [pod.call("list_written", "./out")[0]]
    paths, passed_over = choose_files(
        listings, spec_of(run="true", artifacts="out", tests="out/**/*.xml"), ROOM
    )
    assert paths == ["out/lib/r.xml", "out/lib/a.so", "out/lib/a.so.1", "out/lib64/a.so.1"]
    assert list(passed_over) == ["out/outside"]
    assert links_in(listings, only_written=True) == {"out/lib/a.so": "out/lib/a.so.1", "out/lib64": "out/lib"}


async def test_source_in_and_written_files_out(pod, tmp_path):
    source = pack(tmp_path / "source.tar.gz", {"out/old.txt": "old\n"}).read_bytes()
    assert pod.call("take_source", len(source), data=source) == (b"", 0)
    written = {"out/a b é.txt": b"one\ntwo", "out/back\\slash.txt": b"three\n", "out/empty.txt": b""}
    for name, data in written.items():
        (pod.folder / "workspace" / name).write_bytes(data)

    follow = ("\n".join(as_expressions(["out/*.txt", "!out/back*"])), "./out")
    assert pod.call("follow", "lines", *follow)[0].decode() == "[out/a b é.txt] one\n"
    assert pod.call("follow", "all", *follow)[0].decode() == "[out/a b é.txt] two\n"

    paths, passed_over = choose_files(
        [pod.call("list_written", "./out")[0]], spec_of(run="true", artifacts="out"), ROOM
    )
    names = "".join(f"./{path}\0" for path in [*paths, "vanished"]).encode()
    archive, code = pod.call("pack_files", len(names), data=names)
    fetched, collected = FetchedFiles(tmp_path / "fetched"), {}
    masker = Masker(["three"])
    receipt = Receipt("uid", passed_over=passed_over)
    await receive(fetched.begin(0), receipt, masker, lambda: ROOM, lambda write: write(archive))
    fetched.finish(0, receipt, masker)
    assert not any(b"three" in path.read_bytes() for path in (tmp_path / "fetched").iterdir())

    async def sink(name, content, _facts):
        collected[name] = b"".join([chunk async for chunk in content])

    assert await fetched.collect(1, ["**"], sink) == []
    assert (collected, code) == (written | {"out/back\\slash.txt": b"***\n"}, 0)
    with pytest.raises(UnavailableError, match="arrived broken"):
        await receive(fetched.begin(0), receipt, masker, lambda: ROOM, lambda write: write(archive[:514]))
    assert fetched.missing(1) == ["The files of node 0 are missing: its pod ended before they were fetched"]


def test_tasks_end_at_their_limit_without_the_daemon(pod):
    pod.set_script("exec sleep 600")
    with pod.start("run_tasks", 1, 0.1) as process:
        assert process.wait() == 143
    with suppress(ProcessLookupError):  # as a container's end would, for a task that started after the signal
        os.killpg(process.pid, signal.SIGKILL)


def test_a_file_counts_as_written_by_its_time_whatever_its_content_or_mode(pod, tmp_path):
    files = dict.fromkeys(("committed.xml", "rewritten.xml", "chmod.xml"), "same")
    source = pack(tmp_path / "source.tar.gz", files).read_bytes()
    workspace = pod.folder / "workspace"
    (workspace / "link.xml").symlink_to("committed.xml")
    assert pod.call("take_source", len(source), data=source) == (b"", 0)
    assert (
        abs((workspace / "committed.xml").stat().st_mtime - (pod.folder / "state/fed").stat().st_mtime) < 60
    )
    (workspace / "chmod.xml").chmod(0o700)
    next_second = (pod.folder / "state/fed").stat().st_mtime + 1  # `await_source` waits for it
    os.utime(workspace / "rewritten.xml", (next_second, next_second))
    listing = pod.call("list_written", ".")[0]
    assert choose_files([listing], spec_of(run="true", tests="*.xml"), ROOM) == (["rewritten.xml"], {})


def test_past_the_limit_of_followed_files_the_log_says_so_once(pod):
    for number in range(5):
        (pod.folder / f"workspace/{number}.log").write_text("line\n")
    follow = ("follow", "lines", "\n".join(as_expressions(["*.log"])), ".")
    note, *lines = pod.call(*follow)[0].decode().splitlines()
    assert (note, len(lines)) == (
        "runferry-note: logs matches more than 3 files. The others are not followed.",
        3,
    )
    assert _NOTE.match(f"{note}\n".encode())  # so the daemon gets it as a note
    assert pod.call(*follow)[0] == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give the workspace to another user")
def test_git_works_in_a_workspace_that_is_another_users(pod):
    workspace = pod.folder / "workspace"
    subprocess.run(["git", "init", "-q", workspace], check=True)
    os.chown(workspace, 1234, 1234)
    assert subprocess.run(
        ["git", "status"], cwd=workspace, env={}, capture_output=True, check=False
    ).returncode
    pod.set_script("git status --short")
    assert pod.call("run_tasks", 1, "unlimited")[1] == 0


def test_a_pod_reads_globs_as_the_other_targets_do(pod):
    paths = [
        "c.txt",
        "cxtxt",
        "a/b.txt",
        "a/c.txt",
        "a/b/c.txt",
        "a/b/c.bin",
        "ab/c.txt",
        "abc.txt",
        "x+(y).txt",
    ]
    singles = "*.txt a/*.txt a/**/*.txt **/c.txt a/** a . ./a/b a/?.txt a/[!b].txt a/[^b].txt a/[!-b].txt a/[!b-].txt"
    lists = [[glob] for glob in (*singles.split(), "a*[!x]c.txt", "x+(y).txt")]
    lists += [["a", "!**/*.bin"], ["**", "!a/?"], ["**", "!a", "a/b/*.txt"]]
    for globs in lists:
        with pod.start("matching", "\n".join(as_expressions(globs))) as process:
            found = process.communicate("".join(f"./{path}\n" for path in paths).encode())[0].decode().split()
        assert found == [f"./{path}" for path in paths if Globs(globs).matches(path)] != [], globs


def test_outputs_and_the_summary_are_handed_over_or_said_to_be_unread(pod):
    pod.set_script(r'printf "a=\\0b" >>$GITHUB_OUTPUT; echo "## Summary" >>$GITHUB_STEP_SUMMARY')
    assert pod.call("run_tasks", 1, "unlimited") == (b"", 0)
    assert pod.call("await_end", 0, 6) == (b"a=\xffb\0## Sum", 0)
    (pod.folder / "scripts/unread").touch()
    assert b"were not read" in pod.call("run_tasks", 1, "unlimited")[0]


def test_a_pod_waits_for_its_go_ahead_only_so_long(pod):
    assert pod.call("await_go_ahead", 0)[1] == 1
    pod.call("go_ahead")
    assert pod.call("await_go_ahead", 0)[1] == 0
