"""Reads a kubeconfig as kubectl does.

kubernetes-asyncio turns the chosen cluster and user into TLS settings and a token. Exec plugins are run
here, because the library tells them nothing of the cluster and looks for them in the wrong folder.
"""

import asyncio
import base64
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.kube_config import KubeConfigLoader
from ruamel.yaml import YAML

from runferry.errors import UnavailableError
from runferry.event_loop import child_process
from runferry.targets.kubernetes.objects import Object, each, seconds_of

RENEW_BEFORE_SECONDS = 300
_TOLD_OF_CLUSTER = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)
_CREDENTIALS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")

Headers = list[tuple[str, str]]


class Kubeconfig:
    """One context of a kubeconfig file, and the last answer of its exec plugin."""

    def __init__(self, path: Path, context: str | None) -> None:
        self._path, self._folder, self._context = path, path.absolute().parent, context
        self._answer: tuple[list[Object], Object] = ([], {})  # the plugin and cluster, and what it said

    async def load(self, settings: Configuration, was_rejected: bool) -> Headers:
        """Read the file again, since tokens rotate, and fill in the settings. Returns headers for each call."""
        cluster, user = await asyncio.to_thread(self._read)
        if (plugin := user.pop("exec", None)) and user.keys().isdisjoint(_CREDENTIALS):
            asked, status = self._answer
            seconds_left = (seconds_of(status.get("expirationTimestamp")) or 0) - time.time()
            if was_rejected or asked != [plugin, cluster] or seconds_left < RENEW_BEFORE_SECONDS:
                status = await self._run(plugin, cluster)
                self._answer = ([plugin, cluster], status)
            user |= _user_of(status)
        chosen = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        await KubeConfigLoader(chosen, "it", config_base_path=str(self._folder)).load_and_set(settings)
        names = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid", "as-groups.*": "Impersonate-Group"}
        return [(header, str(value)) for key, header in names.items() for value in each(user, key)]

    def _read(self) -> tuple[Object, Object]:
        content = YAML(typ="safe", pure=True).load(self._path)

        def entry(kind: str, name: object) -> Object:
            for named in each(content, f"{kind}s.*"):
                if named.get("name") == name:  # to kubectl, an empty value is no value
                    return {key: value for key, value in (named.get(kind) or {}).items() if value}
            raise UnavailableError(f"it has no {kind} named {name}" if name else f"it chooses no {kind}")

        context = entry("context", self._context or next(each(content, "current-context"), None))
        cluster = entry("cluster", context.get("cluster"))
        user = entry("user", context["user"]) if "user" in context else {}
        if not (server := cluster.get("server")):
            raise UnavailableError("its cluster has no server")
        cluster["server"] = server if "://" in server else f"https://{server}"
        if file := cluster.pop("certificate-authority", None):
            cluster.setdefault("certificate-authority-data", _base64((self._folder / file).read_bytes()))
        if "tokenFile" in user:
            user.pop("token", None)
        return cluster, user

    async def _run(self, plugin: Object, cluster: Object) -> Object:
        spec: Object = {"interactive": False}
        if plugin.get("provideClusterInfo"):
            spec["cluster"] = _told_of(cluster)
        request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
        env = os.environ | {entry["name"]: str(entry.get("value", "")) for entry in each(plugin, "env.*")}
        env["KUBERNETES_EXEC_INFO"] = json.dumps(request, default=str)
        command = str(plugin.get("command"))
        words = [
            str(self._folder / command) if "/" in command else command,
            *map(str, each(plugin, "args.*")),
        ]

        def unstartable(error: OSError) -> Exception:
            hint = plugin.get("installHint") or ""
            return UnavailableError(f"its plugin {words[0]} cannot be run: {error.strerror}. {hint}".strip())

        async with child_process(words, unstartable, env=env, stdin=DEVNULL) as process:
            output, errors = await process.communicate()
        if process.returncode:
            said = errors.decode(errors="replace").strip()[-1000:]
            raise UnavailableError(f"its plugin {command} exited with code {process.returncode}: {said}")
        with suppress(ValueError, LookupError, TypeError):
            if _user_of(status := dict(json.loads(output)["status"])):
                return status
        raise UnavailableError(f"its plugin {command} printed no ExecCredential with a token or certificate")


def _told_of(cluster: Object) -> Object:
    """What `provideClusterInfo` gives a plugin."""
    told = {key: cluster[key] for key in (*_TOLD_OF_CLUSTER, "certificate-authority-data") if key in cluster}
    for extension in each(cluster, "extensions.*"):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            told["config"] = extension.get("extension")
    return told


def _user_of(status: Object) -> Object:
    """A plugin's answer, in the keys of a kubeconfig's user."""
    pem = {"clientCertificateData": "client-certificate-data", "clientKeyData": "client-key-data"}
    user = {key: _base64(status[name].encode()) for name, key in pem.items() if status.get(name)}
    return user | ({"token": status["token"]} if status.get("token") else {})


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
