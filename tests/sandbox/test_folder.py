import os

import pytest

from runferry.errors import InputError
from runferry.sandbox import folder
from runferry.sandbox.commits import File
from runferry.sandbox.git_folder import git


def write(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("repository", [True, False])
def test_what_git_ignores_is_left_out(tmp_path, repository):
    if repository:
        git("init", cwd=tmp_path)
    write(tmp_path, "a.py", "ünï/b c.txt", "build/out.o", "src/x.log", "state/app.pem", "vendor/lib.py")
    write(tmp_path, ".gitignore", text="\ufeffbuild/\r\n*.log")
    git("init", cwd=tmp_path / "vendor")
    os.mkfifo(tmp_path / "pipe")
    files = folder.read_folder(tmp_path, [tmp_path / "state"])
    assert sorted(files) == [".gitignore", "a.py", "vendor/lib.py", "ünï/b c.txt"]


def test_a_tracked_file_is_served_though_ignored_and_a_deleted_one_is_not(tmp_path):
    write(tmp_path, "kept.log", "deleted.py")
    git("init", cwd=tmp_path)
    git("add", ".", cwd=tmp_path)
    write(tmp_path, ".gitignore", text="*.log\n")
    (tmp_path / "deleted.py").unlink()
    assert sorted(folder.read_folder(tmp_path)) == [".gitignore", "kept.log"]


def test_a_folder_that_its_repository_ignores_is_served_on_its_own(tmp_path):
    git("init", cwd=tmp_path)
    write(tmp_path, ".gitignore", "scratch/run.yml", text="scratch/\n")
    assert list(folder.read_folder(tmp_path / "scratch")) == ["run.yml"]


def test_modes_are_kept_and_links_are_not_followed(tmp_path):
    write(tmp_path, "inside/run.sh", "outside/secret", text="x")
    (tmp_path / "inside/run.sh").chmod(0o755)
    (tmp_path / "inside/link").symlink_to("../outside")
    expected = {"run.sh": File.executable("x"), "link": File.symlink("../outside")}
    assert folder.read_folder(tmp_path / "inside") == expected


def test_a_folder_that_is_too_large_is_refused_unread(tmp_path):
    write(tmp_path, "small", "weights.bin")
    os.truncate(tmp_path / "weights.bin", 501 * 1024 * 1024)
    with pytest.raises(InputError, match=r"more than 500 MB; its largest file is weights\.bin"):
        folder.read_folder(tmp_path)


async def test_an_empty_folder_is_served_privately_and_later_edits_show(api, sandbox, tmp_path):
    folder.add_folder(sandbox, "sandbox/folder", tmp_path)
    write(tmp_path, "new.txt", text="edited")
    path = "GET /repos/sandbox/folder/contents/new.txt"
    assert (await api.app(path, Accept="application/vnd.github.raw+json")).body == b"edited"
    assert (await api.call(path)).status == 404
