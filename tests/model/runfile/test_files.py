import os
import re

import pytest

from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.model.data.origin import github_context
from runferry.model.runfile.files import draft_submission, read_files
from runferry.model.runfile.plan import make_plan
from tests.support.run_files import FILES, plan_of, refusal, with_job

GITHUB = github_context({})
RUN_FILE = """\
name: Café
vars:
  PY: 3.10
jobs:
  train:
    script: entraîner.sub
    args: [é]
  test:
    needs: train
    run: |
      echo naïve
"""
SCRIPT = "#!/bin/bash\n#SBATCH --comment=été\necho fin\n"
CONFIG = """\
state_dir = "état"
[github]
app_id = 1
private_key_file = "clé.pem"
"""
AS_SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "notepad": lambda text: text.rstrip("\n").replace("\n", "\r\n").encode("utf-8-sig"),
}


def read(root, only=()):
    return read_files("run.yml", {}, only, GITHUB, root)


def planned(root, run_file, script):
    (root / "run.yml").write_bytes(run_file)
    (root / "entraîner.sub").write_bytes(script)
    return make_plan(draft_submission("run.yml", read(root), {}, ()), GITHUB)


@pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
def test_how_an_editor_saves_a_file_changes_nothing(tmp_path, save):
    plan = planned(tmp_path, save(RUN_FILE), save(SCRIPT))
    assert (plan.settings.name, plan.jobs[0].script.text, plan.jobs[1].run.text) == (
        "Café",
        SCRIPT,
        "echo naïve\n",
    )
    assert plan == planned(tmp_path, RUN_FILE.encode(), SCRIPT.encode())
    (tmp_path / "c.toml").write_bytes(save(CONFIG))
    config = load_config(tmp_path / "c.toml")
    assert (config.state_dir, config.github.private_key_file) == (tmp_path / "état", tmp_path / "clé.pem")


def test_trailing_spaces_change_no_value(tmp_path):
    blanks = "  "
    untidy = RUN_FILE.replace("\n", blanks + "\n").replace(f"naïve{blanks}", "naïve")
    clean = planned(tmp_path, RUN_FILE.encode(), SCRIPT.encode())
    assert planned(tmp_path, untidy.encode(), SCRIPT.encode()) == clean
    (tmp_path / "c.toml").write_text(CONFIG.replace("\n", blanks + "\n"))
    assert load_config(tmp_path / "c.toml").state_dir == tmp_path / "état"


def test_a_trailing_tab_is_named():
    assert re.match(r"ci/run.yml:3: .* has a tab", refusal(with_job("run: make\t")))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("#!/bin/sh\n# a \\ \nsrun \\ \n  train\n", "s:3: spaces follow the \\"),
        ("#!/bin/sh\ncat <<'EOF'\na\nEOF \npytest\n", "s:4: spaces follow this word"),
        ("#!/bin/sh\rpytest\r", "s:1: its lines end in CR alone"),
        ("x" * 300_000, "s: is larger than the limit of 256 KiB"),
    ],
    ids=["continuation", "here-document", "cr", "large"],
)
def test_a_script_that_would_not_run_as_it_looks_is_refused(script, message):
    assert refusal(with_job("script: s"), files={"s": script}).startswith(message)


def test_harmless_trailing_spaces_stay_in_a_script():
    script = "#!/bin/sh \n#SBATCH -N 2 \ncat <<EOF \nword \nEOF\necho a\\\\ \n"
    assert plan_of(with_job("script: s"), files={"s": script}).jobs[0].script.text == script


def test_a_request_made_by_hand_is_cleaned_too():
    [job] = plan_of(with_job("script: s"), files={"s": "\ufeff#!/bin/sh\r\ntrue"}).jobs
    assert job.script.text == "#!/bin/sh\ntrue\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_another_encoding_gets_a_message_that_names_the_cause(tmp_path, encoding):
    cause = r"not UTF-8 text \(is it UTF-16, or a Windows code page\?\). Save it as UTF-8"
    with pytest.raises(InputError, match=rf"^run.yml:1: .*{cause}"):
        planned(tmp_path, RUN_FILE.encode(encoding), SCRIPT.encode())
    with pytest.raises(InputError, match=rf"^run.yml:6: entraîner.sub:\d: .*{cause}"):
        planned(tmp_path, RUN_FILE.encode(), SCRIPT.encode(encoding))
    (tmp_path / "c.toml").write_text(CONFIG, encoding=encoding)
    with pytest.raises(InputError, match=rf"c.toml:1: .*{cause}"):
        load_config(tmp_path / "c.toml")


def test_every_named_file_is_read_and_no_other(tmp_path):
    text = """jobs:
      a: {script: a.sub, metrics: {files: x, baseline: base.json, gates: {tag: t, better: lower, tolerance: 1}}}
      b: {manifest: m.yml, matrix: {s: [b]}, replace: {S: {file: "${{ matrix.s }}.sh"}}}
    """
    for name, content in {"run.yml": text, "unnamed": "x", **FILES}.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == {"run.yml": text, **FILES}
    assert read(tmp_path, ["b"]).keys() == {"run.yml", "m.yml", "b.sh"}


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "repo"
    (root / ".git").mkdir(parents=True)
    (root / ".git/config").write_text("token")
    (tmp_path / "outside").write_text("private")
    (root / "real").write_text("inside\n")
    (root / "large").write_text("x" * 300_000)
    links = {"in": "real", "out": "../outside", "up": "..", "git": ".git/config", "loop": "loop"}
    for name, destination in links.items():
        (root / name).symlink_to(destination)
    os.mkfifo(root / "fifo")
    return root


def test_a_link_that_stays_inside_is_followed(root):
    (root / "run.yml").write_text(with_job("script: in"))
    assert read(root)["in"] == "inside\n"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("out", "leads out of the repository"),
        ("up/outside", "leads out of the repository"),
        (".git/config", "inside .git"),
        ("git", "inside .git"),
        ("missing", "relative to the repository's root"),
        ("loop", "there is no file"),
        ("fifo", "there is no file"),
        (".", "there is no file"),
        ("x" * 300, "there is no file"),
        ("large", "limit of 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_may_not_be_sent_is_refused(root, path, cause):
    (root / "run.yml").write_text(with_job(f"script: {path}"))
    with pytest.raises(InputError, match=rf"^run.yml:3: .*{cause}"):
        read(root)


def test_a_missing_run_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"^run.yml: cannot be read: No such file"):
        read(tmp_path)
