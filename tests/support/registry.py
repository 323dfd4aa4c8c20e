"""Puts images into a real registry and looks at them, with plain HTTP and none of the product's code."""

import base64
import gzip
import hashlib
import io
import json
import platform
import re
import secrets
import subprocess
import tarfile
import urllib.error
import urllib.request

import pytest

from tests.support.lab import lab_env

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class Images:
    """`path` is a repository that only this test uses."""

    def __init__(self, host, user, password, folder, authorization=None):
        self.host = host
        self.path = f"t{secrets.token_hex(4)}/pax"
        self.repository = f"{host}/{self.path}"
        self.authorization = authorization or basic(user, password)
        password_file = folder / "registry-password"
        password_file.write_text(password + "\n")
        self.settings = {"username": user, "password_file": str(password_file), "plain_http": True}

    def push(self, tag, architectures=()):
        """A new image, or an index of one for each architecture. Returns its digest."""
        if not architectures:
            return self._put(tag, self._image("amd64"))["digest"]
        children = [
            self._put(None, self._image(name)) | {"platform": {"architecture": name, "os": "linux"}}
            for name in architectures
        ]
        return self._put(tag, {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": children})["digest"]

    def push_runnable(self, tag, filler_bytes=0):
        """This host's dash and its libraries, with an entrypoint and no bash. Returns its digest."""
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
            archive.add("/bin/dash", "bin/sh")
            for library in re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/dash"], text=True)):
                archive.add(library)
            filler = tarfile.TarInfo("filler")
            filler.size = filler_bytes
            archive.addfile(filler, io.BytesIO(secrets.token_bytes(filler_bytes)))
        config = {
            "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
            "os": "linux",
            "config": {"Entrypoint": ["/bin/sh", "-c", 'echo "entry $GREETING"; exec "$@"', "-"]},
            "rootfs": {"type": "layers", "diff_ids": [digest_of(layer.getvalue())]},
        }
        packed = gzip.compress(layer.getvalue(), compresslevel=0)
        manifest = {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": self._blob(json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json"),
            "layers": [self._blob(packed, "application/vnd.oci.image.layer.v1.tar+gzip")],
        }
        return self._put(tag, manifest)["digest"]

    def tag(self, digest, tag):
        content = self._get(self.path, "manifests", digest)
        self._call("PUT", f"/v2/{self.path}/manifests/{tag}", content, json.loads(content)["mediaType"])

    def delete(self, digest):
        self._call("DELETE", f"/v2/{self.path}/manifests/{digest}")

    def pull(self, version, path=None):
        """Fetch every part as a container runtime would. Returns the digest, if there is such a tag."""
        path = path or self.path
        try:
            content = self._get(path, "manifests", version)
        except urllib.error.HTTPError as error:
            assert error.code == 404
            return None
        manifest = json.loads(content)
        for child in manifest.get("manifests", ()):
            assert self.pull(child["digest"], path) == child["digest"]
        for blob in [manifest["config"], *manifest["layers"]] if "config" in manifest else ():
            assert digest_of(self._get(path, "blobs", blob["digest"])) == blob["digest"]
        return digest_of(content)

    def _image(self, architecture):
        config = json.dumps({"architecture": architecture, "os": "linux"}).encode()
        return {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": self._blob(config, "application/vnd.oci.image.config.v1+json"),
            "layers": [self._blob(secrets.token_bytes(64), "application/vnd.oci.image.layer.v1.tar")],
        }

    def _blob(self, content, media_type):
        headers, _ = self._call("POST", f"/v2/{self.path}/blobs/uploads/")
        place = headers["Location"].removeprefix(f"http://{self.host}")
        self._call("PUT", f"{place}&digest={digest_of(content)}", content)
        return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

    def _put(self, tag, manifest):
        content = json.dumps(manifest, indent=3).encode()
        digest = digest_of(content)
        self._call("PUT", f"/v2/{self.path}/manifests/{tag or digest}", content, manifest["mediaType"])
        return {"mediaType": manifest["mediaType"], "digest": digest, "size": len(content)}

    def _get(self, path, kind, version):
        return self._call("GET", f"/v2/{path}/{kind}/{version}")[1]

    def _call(self, method, path, body=None, content_type="application/octet-stream"):
        headers = {
            "Authorization": self.authorization,
            "Accept": f"{OCI_MANIFEST}, {OCI_INDEX}",
            "Content-Type": content_type,
        }
        request = urllib.request.Request(f"http://{self.host}{path}", body, headers, method=method)
        with DIRECT.open(request, timeout=30) as response:
            return response.headers, response.read()


@pytest.fixture
def images(tmp_path):
    env = lab_env("registry")
    return Images(env["REGISTRY_HOST"], env["REGISTRY_USER"], env["REGISTRY_PASSWORD"], tmp_path)
