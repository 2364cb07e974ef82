"""URL credentials reach no file and no message."""

import traceback
from pathlib import Path

import pytest

import farfold as ff
from farfold.io import checkpoints
from farfold.io.urls import get_display_path, join_url, redact_url
from farfold.report.document import Document
from farfold.sanitize import sanitize_message
from storage_inputs import FAST_OPTIONS, read_files, run_cli, write_raster


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://host/a.csv?X-Amz-Signature=SECRET&b=c/d.e", "https://host/a.csv"),
        ("https://host/a.csv?SECRET", "https://host/a.csv"),
        ("https://SECRET@host/a.csv", "https://host/a.csv"),
        ("sftp://user:SE@CRET@host:22/a.csv", "sftp://host:22/a.csv"),
        ("http://Jane Doe:my SECRET@host/a.csv", "http://host/a.csv"),
        ("s3://KEY:SEC/RET@bucket/a.csv", "s3://bucket/a.csv"),
        ("ftp://user:/SECRET@host/a.csv", "ftp://host/a.csv"),
        ("tcp://user:SECRET@host:8786", "tcp://host:8786"),
        ("simplecache::https://user:SECRET@host/a.csv", "simplecache::https://host/a.csv"),
        ("zip://a.csv::https://user:SECRET@host/b.zip?sig=SECRET", "zip://a.csv::https://host/b.zip"),
        ("http://host:8000/a@2x.csv", "http://host:8000/a@2x.csv"),
        ("zip://a.csv::s3://bucket/b@1.zip", "zip://a.csv::s3://bucket/b@1.zip"),
        ("abfs://container@account.dfs.example/a.csv", "abfs://container@account.dfs.example/a.csv"),
    ],
)
def test_redaction_removes_only_credentials(url, expected):
    assert redact_url(url) == expected
    assert sanitize_message(f"Cannot read '{url}' today") == f"Cannot read '{expected}' today"


def test_url_operations_keep_query_and_chain():
    assert join_url("https://host/a/study.toml?sig=x/y", "../b c.csv") == "https://host/a/b%20c.csv?sig=x/y"
    assert join_url("zip://study.toml::s3://bucket/a.zip", "../b.csv") == "zip://b.csv::s3://bucket/a.zip"
    assert get_display_path("https://host/b%20c.TIF?sig=x/y.csv").name == "b c.TIF"


def test_map_command_resumes_with_new_signature_and_stores_none(http_server, monkeypatch):
    write_raster("elevation.tif")
    base_url = http_server.url.replace("://", "://user:SECRET@")

    def run_map(signature):
        query = f"?sig={signature}/SECRET.csv"
        return run_cli(
            "map", f"{base_url}/plots.csv{query}", *FAST_OPTIONS, "--rasters", f"{base_url}/elevation.tif{query}"
        )

    def fail_write(document, output):
        raise ConnectionResetError("Connection reset by peer")

    monkeypatch.setattr(checkpoints, "MIN_COMPUTE_TO_WRITE_RATIO", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Document, "write", fail_write)
        assert run_map("first").exit_code == 1
    stored_names = {path.name for path in Path("plots-agb-map", checkpoints.CHECKPOINT_DIRECTORY).iterdir()}
    monkeypatch.setattr(checkpoints.Checkpoints, "clear", lambda self: None)
    result = run_map("second")
    files = read_files("plots-agb-map")
    assert result.exit_code == 0
    assert "finished tasks were reused" in result.output
    assert {path.name for path in Path("plots-agb-map", checkpoints.CHECKPOINT_DIRECTORY).iterdir()} == stored_names
    assert "SECRET" not in result.output
    assert [name for name, content in files.items() if b"SECRET" in content] == []
    assert f"{http_server.url}/elevation.tif".encode() in files["study.toml"]


@pytest.mark.parametrize("status", [403, 404, 503])
def test_http_error_traceback_has_no_credentials(http_server, status):
    http_server.error_statuses["/plots.csv"] = status
    url = http_server.url.replace("://", "://user:SECRET@") + "/plots.csv?sig=SECRET"
    with pytest.raises(ff.InputError, match=f"{http_server.url}/plots.csv") as raised:
        ff.read_samples(url, target="agb")
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_invalid_setting_message_has_no_credentials():
    Path("study.toml").write_text('[table]\npath = ["https://user:SECRET@127.0.0.1/a.csv?sig=SECRET"]\ntarget = "agb"')
    result = run_cli("run", "study.toml")
    assert result.exit_code == 2
    assert "SECRET" not in result.output


def test_usage_error_has_no_credentials():
    result = run_cli("validate", "plots.csv", "https://127.0.0.1/extra.csv?sig=SECRET", *FAST_OPTIONS)
    assert "extra.csv" in result.stderr
    assert "SECRET" not in result.stderr
