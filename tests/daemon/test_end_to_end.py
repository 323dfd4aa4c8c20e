"""A request's whole way, through real processes, on the local target."""

import signal

import pytest
from markdown_it import MarkdownIt

from runferry.sandbox.commits import File


async def test_a_job_runs_in_the_source_and_its_log_and_verdict_arrive(stack):
    client = await stack.run(
        """
        vars: {WHO: world}
        jobs:
          greet:
            run: echo "$(cat greeting.txt) $WHO"
        """,
        "--var=WHO=cluster",
        files={"greeting.txt": "hello"},
    )

    assert client.code == 0, client.output
    assert "hello cluster" in client.stdout
    assert client.jobs["greet"]["conclusion"] == "success"
    assert stack.check("runferry: ci").conclusion == "success"
    job_check = await stack.completed("runferry / ci / greet")
    assert (job_check.conclusion, "hello cluster" in job_check.text) == ("success", True)


@pytest.mark.slow
async def test_sigterm_stops_the_daemon_and_leaves_its_jobs_running(stack, tmp_path):
    gate = tmp_path / "gate"
    client = stack.submit(
        f"jobs: {{a: {{run: 'echo before; until [ -e {gate} ]; do sleep 0.1; done; echo after'}}}}"
    )
    first = await stack.start()
    await stack.shown("runferry / ci / a", "before")

    second = await stack.spawn_daemon().ended()
    assert second.code == 3
    assert f"process {first.popen.pid} on " in second.events("daemon.failed")[0]["error"]

    first.signal(signal.SIGTERM)
    assert (await first.ended()).code == 0
    gate.touch()
    await stack.start()

    assert (await client.ended()).code == 0
    assert client.log("a") == "before\nafter\n"
    assert not list(stack.state_dir.glob("*-wal")), "WAL does not work on NFS"
    for line in stack.events():
        if line["event"].startswith("job."):
            assert {"request", "repository", "job", "target", "native_id"} <= line.keys()


HOSTILE = r"""
printf 'bad \377\376 nul \0 done\n'
printf '\033[31mred\033[0m\n'
printf '10%%\r50%%\r100%%\n'
printf 'caf\303'; sleep 1; printf '\251\n'
echo '``` </details><script>alert(1)</script> @someone'
echo '::error::forged'; echo 'x ##[error]forged'
"""


@pytest.mark.slow
async def test_any_output_gives_a_readable_tail_and_stays_text_and_the_stored_log_keeps_the_bytes(stack):
    stack.config["housekeeping"] = {"max_log_mb": 1}
    client = await stack.run(
        r"""
        jobs:
          odd: {run: bash odd.sh}
          long: {run: "head -c 100000000 /dev/zero | tr '\\0' x; echo; echo the end"}
        """,
        files={"odd.sh": HOSTILE},
    )

    assert client.code == 0, client.output
    odd, long = [await stack.completed(f"runferry / ci / {name}") for name in ("odd", "long")]
    assert "\nred\n100%\ncafé\n" in odd.text
    page = MarkdownIt().render(odd.text)
    assert page.count("<code") == 1
    assert "@someone" in page.partition("<code")[2].partition("</code>")[0]
    assert "<script>" not in page
    assert "the end" in long.text

    [odd_log], [long_log] = (
        stack.state_dir.glob(f"requests/*/jobs/{name}-*/log.txt") for name in ("odd", "long")
    )
    assert odd_log.read_bytes().startswith(
        b"bad \xff\xfe nul \0 done\n\x1b[31mred\x1b[0m\n10%\r50%\r100%\ncaf\xc3\xa9\n"
    )
    assert long_log.stat().st_size < 2_000_000
    assert b"bytes left out: a stored log is capped at 1 MiB" in long_log.read_bytes()
    assert long_log.read_bytes().endswith(b"x\nthe end\n")


@pytest.mark.slow
@pytest.mark.parametrize("lfs", [False, pytest.param(True, marks=pytest.mark.tools)])
async def test_submodules_and_lfs_are_checked_out_but_no_private_repository_that_was_not_granted(stack, lfs):
    github = stack.github
    stack.policy["submodules"] = ["sandbox/lib"]
    closed = github.add_repository("sandbox/closed", {"private.txt": "x"}, private=True)
    lib = github.add_repository("sandbox/lib", {"lib.txt": "from lib\n"}, private=True)

    def with_submodule(repo):
        files = {
            ".gitmodules": f'[submodule "lib"]\npath = lib\nurl = ../{repo.full_name.partition("/")[2]}.git\n'
        }
        if lfs:
            files |= {".gitattributes": "*.bin filter=lfs\n", "big.bin": File.lfs(b"from lfs\n")}
        github.repo.commit(files | {"lib": File.submodule(repo.sha)})
        checkout = f"{{submodules: true, lfs: {str(lfs).lower()}}}"
        return stack.run(
            f"jobs: {{a: {{checkout: {checkout}, run: 'cat lib/*.txt {'big.bin' * lfs}; ls -A'}}}}"
        )

    granted = await with_submodule(lib)
    assert granted.code == 0, granted.output
    assert granted.log("a").startswith("from lib\n" + "from lfs\n" * lfs)
    assert ".git" in granted.log("a").split()

    refused = await with_submodule(closed)
    assert refused.code == 1
    assert "`submodules` setting" in refused.jobs["a"]["reason"]


@pytest.mark.slow
async def test_a_pull_requests_job_knows_its_branches(stack):
    pull = stack.github.open_pull(changes={"new": "x"})
    script = "echo $GITHUB_REF_TYPE $GITHUB_BASE_REF $GITHUB_HEAD_REF; git diff --name-only HEAD^"
    run_file = f"jobs: {{a: {{checkout: {{fetch-depth: 2}}, run: '{script}'}}}}"
    client = await stack.run(run_file, job=stack.github.start_job(pull=pull))
    assert client.log("a") == f"branch main {pull.branch}\nnew\n"
