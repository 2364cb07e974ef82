"""An S3 server and an HTTP server on loopback, and a working directory with a small table."""

import os
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from storage_inputs import make_plot_table


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_plot_table().to_csv("plots.csv", index=False)


@pytest.fixture(scope="session")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket_url(s3_endpoint, monkeypatch):
    """A new bucket. The environment hides real credentials and points every client at the loopback server."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_S3_ENDPOINT": s3_endpoint,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = {"endpoint_url": s3_endpoint, "skip_instance_cache": True, "use_listings_cache": False}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    bucket = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture(params=["local", "s3"])
def out(request):
    """An output directory that does not exist yet."""
    return "out" if request.param == "local" else request.getfixturevalue("bucket_url") + "/out"


class RequestHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        if status := self.server.error_statuses.get(urlsplit(self.path).path):
            return self.send_error(status)
        return super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_server(tmp_path):
    """Serves the working directory at `url`. `error_statuses` maps a path to the status to answer with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=tmp_path)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.error_statuses = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
