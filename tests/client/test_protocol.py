"""The example in docs/protocol.md, run as it stands against a real daemon."""

import asyncio
import json
import os
import re

import pytest

from runferry.model.data.submission import Submission
from runferry.model.protocol.reply import JobReport, Reply
from tests.support.lab import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text()


@pytest.mark.tools
async def test_the_curl_example_gets_its_verdict(stack):
    stack.commit({"ci.yml": "jobs: {hello: {run: echo by curl}}"})
    await stack.start()
    script = re.search(r"```bash\n(.*?)```", PAGE, re.DOTALL)[1]
    env = {"PATH": os.defpath} | stack.github.start_job().env
    process = await asyncio.create_subprocess_exec("bash", "-c", script, cwd=stack.checkout, env=env)
    assert await process.wait() == 0
    reply = json.loads((stack.checkout / "reply.json").read_text())
    assert reply["tails"] == {"hello": {"first_line": 0, "text": "by curl\n"}}


def test_every_field_is_documented():
    pages = PAGE + (ROOT / "docs/workflows.md").read_text()
    fields = [*Submission.model_fields, *Reply.model_fields, *JobReport.model_fields]
    assert [name for name in fields if f"`{name}`" not in pages and f'"{name}"' not in pages] == []
