"""Tell a store's refusals from its outages. A small server gives answers that real ones can."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from jobyard.system.url_catalogue import Catalogue
from jobyard.system.urls import StorageError
from jobyard.transfer.ends import UrlEnd
from jobyard.transfer.storage import Storage
from jobyard.transfer.tree import TreeEntry
from jobyard.transfer.urls import ObjectLost, copy_once


class Handler(BaseHTTPRequestHandler):
    """Answers a path that ends in /STATUS-CODE with that error, and refuses every deletion."""

    protocol_version = "HTTP/1.1"  # which answers Expect: 100-continue

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("?delete"):
            error = "<Error><Key>a/b</Key><Code>AccessDenied</Code></Error>"
            status, body = 200, f"<DeleteResult>{error}</DeleteResult>"
        elif "?" in self.path:
            status, body = 200, "<ListBucketResult></ListBucketResult>"
        else:
            status, _, code = self.path.rpartition("/")[2].partition("-")
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        self.send_response(int(status))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode() * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    import s3fs

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd, pytest.MonkeyPatch.context() as p:
        threading.Thread(target=httpd.serve_forever, args=[0.05], daemon=True).start()
        p.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{httpd.server_port}")
        p.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN":
            p.setenv(name, "dummy")
        s3fs.S3FileSystem.clear_instance_cache()
        yield url
        s3fs.S3FileSystem.clear_instance_cache()
        httpd.shutdown()


@pytest.mark.parametrize("status", [404, 410])
def test_a_file_that_is_gone_from_the_web_is_missing(server, tmp_path, status):
    assert Catalogue().state(f"{server}/{status}") is None
    with pytest.raises(ObjectLost):
        copy_once([(f"{server}/{status}", f"{tmp_path}/copy")])


@pytest.mark.parametrize(("status", "is_outage"), [(503, True), (429, True), (403, False)])
def test_no_other_failure_of_http_means_missing(server, tmp_path, status, is_outage):
    url = f"{server}/{status}"
    for step in lambda: Catalogue().state(url), lambda: copy_once([(url, f"{tmp_path}/copy")]):
        with pytest.raises(StorageError, match=f": {status}") as caught:
            step()
        assert (not caught.value.remedy) == is_outage


@pytest.mark.parametrize(
    ("answer", "is_outage", "is_final"),
    [
        ("400-KeyTooLongError", False, True),
        ("400-ExpiredToken", False, True),
        ("403-AccessDenied", False, False),
        ("400-BadDigest", True, False),
    ],
)
def test_what_s3_will_never_take_is_not_sent_for_ever(
    server, tmp_path, answer, is_outage, is_final
):
    (tmp_path / "file").write_text("1")
    with pytest.raises(StorageError, match=answer[4:]) as caught:
        copy_once([(f"{tmp_path}/file", f"s3://bucket/{answer}")])
    assert (not caught.value.remedy, caught.value.is_final) == (is_outage, is_final)


def test_a_refused_deletion_is_an_error(server):
    with pytest.raises(StorageError, match="cannot delete s3://bucket/a/b: AccessDenied"):
        Storage("s3://bucket/a").remove(["b"])


@pytest.mark.parametrize("size", [0, 160_000 << 20, 5 << 40])
def test_any_object_fits_in_the_parts_that_s3_allows(size):
    system = Mock(root_marker="")
    UrlEnd("bucket/key", system).write(TreeEntry(size=size))
    assert 5 << 20 <= system.open.call_args.kwargs["block_size"] >= size / 10_000
