"""Habits from GitHub Actions either work, or get the advice that the manual lists for them."""

import re

import pytest

from runferry.model.common.from_actions import TABLES, advice
from tests.support.lab import ROOT
from tests.support.operating import run_command
from tests.support.run_files import plan_of, refusal, with_job

PAGE = ROOT / "docs/from-actions.md"
GENERATED = "<!-- The rest is written by: python -m tests.model.runfile.test_from_actions -->\n"
HEADINGS = {
    "top": "At the top of the file",
    "job": "In a job",
    "contexts": "In `${{ }}`",
    "variables": "As a variable",
}


def page():
    lines = []
    for table, heading in HEADINGS.items():
        lines += ["", f"| {heading} | In a run file |", "|---|---|"]
        for names, text in TABLES[table].items():
            text = re.sub(r"(?<![`=:])\$[A-Z_]+", r"`\g<0>`", text)
            lines.append(f"| {', '.join(f'`{name}`' for name in names.split())} | {text} |")
    return PAGE.read_text().partition(GENERATED)[0] + GENERATED + "\n".join(lines) + "\n"


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run: python -m tests.model.runfile.test_from_actions"


def test_each_key_and_context_gets_its_advice():
    files = {
        "top": lambda name: f"'{name}': x\njobs: {{a: {{run: x}}}}",
        "job": lambda name: with_job(f"run: x\n{name}: x"),
        "contexts": lambda name: with_job(f"run: x\nenv: {{A: '${{{{ {name}.more }}}}'}}"),
    }
    for table, file in files.items():
        for name, text in advice(table).items():
            assert text in refusal(file(name)), name


@pytest.mark.parametrize(
    ("lookup", "said"),
    [
        ("matrix.py-ver", '"$MATRIX_PY_VER"'),
        ("vars.IMAGE", '"$IMAGE"'),
        ("github.sha", '"$GITHUB_SHA"'),
        ("secrets.HF", "under the job's `secrets`"),
        ("needs.a.outputs.b", "under 'env'"),
    ],
)
def test_an_expression_in_run_is_answered_with_its_own_variable(lookup, said):
    assert said in refusal(with_job(f"run: echo ${{{{ {lookup} }}}}"))


def test_a_list_may_be_written_as_lines_but_an_argument_stays_whole():
    text = "jobs:\n  a: {run: x}\n  b: {run: x}\n  c:\n    run: x\n    needs: |\n      a\n      b\n"
    job = plan_of(text + "    artifacts: |\n      a.txt\n\n      b c.txt\n").jobs[2]
    assert (job.needs, job.artifacts) == (("a", "b"), ("a.txt", "b c.txt"))
    [job] = plan_of(with_job('script: s\nargs: "a\\nb"'), files={"s": "#!/bin/sh\n"}).jobs
    assert job.script.args == ("a\nb",)


def test_check_warns_of_variables_that_jobs_do_not_get_and_takes_several_files(tmp_path):
    files = {"a.yml": "run: echo A=1 >>$GITHUB_ENV", "b.yml": "nodes: 1", "c.yml": "run: make"}
    for name, keys in files.items():
        (tmp_path / name).write_text(with_job(keys))

    ended = run_command("check", *(tmp_path / name for name in files))

    assert advice("variables")["GITHUB_ENV"] in ended.output
    assert ("sbatch" in ended.output, "values.sh" in ended.output) == (True, False)
    assert (ended.code, "b.yml:" in ended.output, ended.output.count(" is valid")) == (2, True, 2)


if __name__ == "__main__":
    PAGE.write_text(page())
