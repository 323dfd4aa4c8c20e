"""The operator's guides: the rules that `init` writes, and the commands that make a kubeconfig."""

import asyncio
import os
import re
import subprocess
from pathlib import Path

import pytest

from runferry.model.config.load import load_config
from runferry.operator.doctor import policy
from tests.support.lab import lab_env
from tests.support.operating import blocks_of, run_command
from tests.support.waiting import until


@pytest.mark.parametrize("flags", [["--local"], ["--ssh", "ci@login", "--workspace", "/nfs/ci"]])
def test_the_untrusted_rules_of_init_are_no_warning(home, flags):
    run_command("init", "--repo", "acme/jax", "--app-id", 7, "--no-kubernetes", *flags)

    found = policy.diagnose(load_config(home / ".config/runferry/config.toml"))

    assert {(each.subject, each.status) for each in found} == {("untrusted jobs", "ok")}


@pytest.mark.kubernetes
async def test_the_kubeconfig_of_the_manual_has_the_roles_rights_and_no_more(k8s, tmp_path):
    [recipe] = [each for each in blocks_of("kubernetes.md", "sh") if "runferry-token" in each]
    lab = lab_env("kubernetes")
    env = {
        "PATH": f"{Path(lab['K8S_LAB_KUBECTL']).parent}:{os.defpath}",
        "KUBECONFIG": lab["K8S_LAB_ADMIN_KUBECONFIG"],
        "HOME": str(tmp_path),
    }
    k8s.kubeconfig.unlink()

    async def shell(script):
        command = ["bash", "-ec", re.sub(r"(-n|namespace:) ci\b", rf"\1 {k8s.namespace}", script)]
        done = await asyncio.to_thread(
            subprocess.run, command, env=env, cwd=tmp_path, capture_output=True, text=True
        )
        return done.stdout, done.stderr

    try:
        assert (await shell(recipe))[1] == ""
        asks = "export KUBECONFIG=kubeconfig; kubectl auth can-i create jobs; kubectl auth can-i create roles"
        assert (await shell(asks))[0] == "yes\nno\n"
        assert k8s.kubeconfig.stat().st_mode & 0o077 == 0
    finally:
        await shell("kubectl -n ci delete secret runferry-token")
    await until(k8s.is_as_before)
