"""Real MinIO and Azurite in child processes, on free loopback ports.

Google has no emulator that works here, so `gs://` is Google's client reading a public MinIO bucket.
"""

import base64
import hashlib
import hmac
import json
import os
import subprocess
import urllib.request
import uuid
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote

from botocore.config import Config
from botocore.session import Session

from tests.support.server import HOST, free_ports, peer, wait_until

NOBODY = f"{HOST}:1"  # where nothing listens
_FORCE = ("x-minio-force-delete", "true")
_CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_", "GCE_", "TRITON_CLOUD_", "IDENTITY_")


def leave_the_clouds(monkeypatch, home):
    """No credential chain can then find the developer's accounts, or ask anything but loopback."""
    for name in list(os.environ):
        if name.startswith(_CLOUD_PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "PEERS": os.environ.get("PEERS") or Path("~/.cache/trimaran/peers").expanduser(),  # while ~ is the real one
        "HOME": home,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{NOBODY}",
        "AWS_METADATA_ENDPOINT": f"http://{NOBODY}",
        "AWS_ENDPOINT_URL": f"http://{NOBODY}",
        "GCE_METADATA_HOST": NOBODY,
        "GCE_METADATA_IP": NOBODY,
        "GOOGLE_BASE_URL": f"http://{NOBODY}",
        "AZURE_MSI_ENDPOINT": f"http://{NOBODY}",
        "AZURE_AUTHORITY_HOST": f"http://{NOBODY}",
        "AZURE_STORAGE_ENDPOINT": f"http://{NOBODY}",
    }.items():
        monkeypatch.setenv(name, str(value))


class _Store:
    """Use it as a context manager."""

    def __init__(self, folder):
        self.folder = folder
        (self.port,) = free_ports(1)
        self.url = f"http://{HOST}:{self.port}"

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def _start(self, command, variables, health_path):
        def is_up():
            assert self._process.poll() is None, f"{command[0]} exited"
            with suppress(OSError):
                try:
                    return _open(self.url + health_path).status == 200
                except HTTPError as answer:
                    return answer.code < 500

        self._process = subprocess.Popen(
            command, env=os.environ | variables, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        wait_until(is_up)
        return self


class Minio(_Store):
    KEY_ID, SECRET = "trimaran", "minio-sesame"

    def __enter__(self):
        self.client = self.client_of("s3")
        command = [peer("minio"), "server", "--quiet", f"--address={HOST}:{self.port}", "data"]
        variables = {"MINIO_ROOT_USER": self.KEY_ID, "MINIO_ROOT_PASSWORD": self.SECRET, "HOME": str(self.folder)}
        return self._start(command, variables, "/minio/health/cluster")

    def client_of(self, service):
        config = Config(proxies={}, defaults_mode="legacy")
        keys = {"aws_access_key_id": self.KEY_ID, "aws_secret_access_key": self.SECRET}
        return Session().create_client(service, "us-east-1", endpoint_url=self.url, config=config, **keys)

    def new_bucket(self, *, is_public=False):
        name = uuid.uuid4().hex
        self.client.create_bucket(Bucket=name)
        if is_public:
            actions, resources = ["s3:GetObject", "s3:ListBucket"], [f"arn:aws:s3:::{name}{end}" for end in ("", "/*")]
            rule = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
            self.client.put_bucket_policy(
                Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
            )
        return name

    def remove_bucket(self, name):
        """With all that is in it, in one step."""
        event = "before-sign.s3.DeleteBucket"
        self.client.meta.events.register(event, lambda request, **_: request.headers.add_header(*_FORCE), "force")
        self.client.delete_bucket(Bucket=name)

    def put(self, bucket, key, content):
        self.client.put_object(Bucket=bucket, Key=key, Body=content)


class Azurite(_Store):
    ACCOUNT, SECRET = "trimaran", base64.b64encode(b"azurite-sesame").decode()

    def __enter__(self):
        command = [peer("azurite-blob"), "--silent", "--inMemoryPersistence", "--blobHost", HOST]
        variables = {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.SECRET}"}
        return self._start([*command, "--blobPort", str(self.port)], variables, "/")

    def new_bucket(self):
        name = uuid.uuid4().hex
        self._put(name, b"", restype="container")
        return name

    def put(self, bucket, key, content):
        self._put(f"{bucket}/{quote(key, safe='')}", content)

    def _put(self, path, content, restype=""):
        """obstore makes no containers, and no keys that it would refuse to read."""
        path, kind = f"/{self.ACCOUNT}/{path}", "application/octet-stream"
        headers = {"x-ms-blob-type": "BlockBlob", "x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = ["PUT", "", "", str(len(content) or ""), "", kind, *[""] * 6, *map(":".join, headers.items())]
        lines += [f"/{self.ACCOUNT}{path}", *([f"restype:{restype}"] if restype else [])]
        signature = hmac.digest(base64.b64decode(self.SECRET), "\n".join(lines).encode(), hashlib.sha256)
        headers |= {"Authorization": f"SharedKey {self.ACCOUNT}:{base64.b64encode(signature).decode()}"}
        url = self.url + path + (f"?restype={restype}" if restype else "")
        _open(urllib.request.Request(url, content, headers | {"Content-Type": kind}, method="PUT"))


def _open(request):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return reply
