import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.object_stores import Azurite, Minio, leave_the_clouds
from tests.support.server import HOST
from trimaran.host.content_cache import ContentCache
from trimaran.repository.stores import open_repositories, remote


@dataclass
class Cloud:
    """A new, empty repository in one of the stores."""

    store: Minio | Azurite
    bucket: str
    location: str
    cache: ContentCache

    def put(self, files):
        for key, content in files.items():
            self.store.put(self.bucket, f"models/{key}", content)

    def open(self, location=None):
        return open_repositories([location or self.location], self.cache)[0]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as store:
        yield store


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as store:
        yield store


@pytest.fixture
def cache(tmp_path, monkeypatch):
    leave_the_clouds(monkeypatch, tmp_path)
    monkeypatch.setattr(remote, "QUIET_S", -60)
    return ContentCache(tmp_path / "cache", 10**9)


@pytest.fixture
def s3(minio, cache, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.SECRET)
    bucket = minio.new_bucket()
    return Cloud(minio, bucket, f"s3://{HOST}:{minio.port}/{bucket}/models", cache)


@pytest.fixture
def gs(minio, cache, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", minio.url)
    bucket = minio.new_bucket(is_public=True)
    return Cloud(minio, bucket, f"gs://{bucket}/models", cache)


@pytest.fixture
def azure(azurite, cache, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{azurite.url}/{azurite.ACCOUNT}")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", azurite.ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_KEY", azurite.SECRET)
    bucket = azurite.new_bucket()
    return Cloud(azurite, bucket, f"as://{azurite.ACCOUNT}/{bucket}/models", cache)


@pytest.fixture(params=["s3", "gs", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stand_in():
    """Serves `answer(request)`, which gives a status, a body and perhaps headers, and returns HOST:PORT."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body, *headers = answer(self)
                body = json.dumps(body).encode() if isinstance(body, dict) else body
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body), "Connection": "close"} | dict(*headers)).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_PUT = do_POST = respond

        servers.append(server := ThreadingHTTPServer((HOST, 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"{HOST}:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
