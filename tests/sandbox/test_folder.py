import os

import pytest

from runferry.errors import InputError
from runferry.sandbox import folder
from runferry.sandbox.commits import File
from runferry.sandbox.git_folder import GitFolder, git


def read(root, without=()):
    store = GitFolder()
    return {
        name: File(file.content, file.mode) for name, file in folder.read_folder(root, store, without).items()
    }


def write(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("repository", [True, False])
def test_what_git_ignores_is_left_out(tmp_path, repository):
    if repository:
        git("init", cwd=tmp_path)
    write(
        tmp_path,
        "a.py",
        'q"\\\n',
        "ünï/b c.txt",
        "build/out.o",
        "src/x.log",
        "state/app.pem",
        "vendor/lib.py",
    )
    write(tmp_path, ".gitignore", text="\ufeffbuild/\r\n*.log")
    git("init", cwd=tmp_path / "vendor")
    os.mkfifo(tmp_path / "pipe")
    files = read(tmp_path, [tmp_path / "state"])
    assert sorted(files) == [".gitignore", "a.py", 'q"\\\n', "vendor/lib.py", "ünï/b c.txt"]


def test_a_tracked_file_is_served_though_ignored_and_a_deleted_one_is_not(tmp_path):
    write(tmp_path, "kept.log", "deleted.py")
    git("init", cwd=tmp_path)
    git("add", ".", cwd=tmp_path)
    write(tmp_path, ".gitignore", text="*.log\n")
    (tmp_path / "deleted.py").unlink()
    assert sorted(read(tmp_path)) == [".gitignore", "kept.log"]


def test_a_folder_that_its_repository_ignores_is_served_on_its_own(tmp_path):
    git("init", cwd=tmp_path)
    write(tmp_path, ".gitignore", "scratch/run.yml", text="scratch/\n")
    assert list(read(tmp_path / "scratch")) == ["run.yml"]


def test_modes_are_kept_and_links_are_not_followed(tmp_path):
    write(tmp_path, "inside/run.sh", "outside/secret", text="x")
    (tmp_path / "inside/run.sh").chmod(0o755)
    (tmp_path / "inside/link").symlink_to("../outside")
    expected = {"run.sh": File.executable("x"), "link": File.symlink("../outside")}
    assert read(tmp_path / "inside") == expected


def test_a_folder_that_is_too_large_is_refused_unread(tmp_path):
    write(tmp_path, "small", "weights.bin")
    os.truncate(tmp_path / "weights.bin", 501 * 1024 * 1024)
    with pytest.raises(InputError, match=r"more than 500 MB; its largest file is weights\.bin"):
        read(tmp_path)


async def test_a_folder_is_served_privately_and_takes_no_request_after_an_edit(api, sandbox, tmp_path):
    write(tmp_path, "a.txt", "removed.txt", text="first")
    write(tmp_path, ".gitignore", text="out/")
    repo = folder.add_folder(sandbox, "sandbox/folder", tmp_path, without=[tmp_path / "state"])
    write(tmp_path, "out/result.json", "state/record")
    assert repo.edited_files() == []
    write(tmp_path, "a.txt", "tests/new.txt", text="edited")
    (tmp_path / "removed.txt").unlink()
    assert repo.edited_files() == ["a.txt", "removed.txt", "tests/new.txt"]
    path = "GET /repos/sandbox/folder/contents/a.txt"
    assert (await api.app(path, Accept="application/vnd.github.raw+json")).body == b"first"
    assert (await api.call(path)).status == 404
    refused = await api.app("POST /repos/sandbox/folder/deployments", {"ref": "main"})
    assert "You have added or edited a.txt since the sandbox started" in refused.json()["message"]
