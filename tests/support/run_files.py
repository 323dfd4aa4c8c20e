"""Plans from run file text, for the tests of the run file itself."""

import textwrap

import pytest

from runferry.errors import InputError
from runferry.model.data.origin import github_context
from runferry.model.data.submission import Submission
from runferry.model.runfile.plan import make_plan

FILES = {"a.sub": "#!/bin/bash\ntrue\n", "m.yml": "kind: Job\n", "base.json": "{}", "b.sh": "echo b\n"}


def plan_of(text, *, files=FILES, vars=None, only=(), request="request-1"):
    submission = Submission(
        id=request,
        queue="runferry",
        accept_by=0,
        file="ci/run.yml",
        files={"ci/run.yml": textwrap.dedent(text).lstrip("\n"), **files},
        vars=vars or {},
        only=only,
    )
    return make_plan(submission, github_context({"GITHUB_REF": "refs/heads/dev"}))


def with_job(keys):
    """A run file whose one job, `a`, has these lines from line 3 on."""
    return "jobs:\n  a:\n" + textwrap.indent(keys, "    ") + "\n"


def refusal(text, **options):
    with pytest.raises(InputError) as caught:
        plan_of(text, **options)
    return str(caught.value)
