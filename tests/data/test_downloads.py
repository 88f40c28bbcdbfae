"""Against a server on the loopback interface. No test may reach a real host."""

import gzip
import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from cdplugin import UserError, get_dataset
from cdplugin.data.downloads import Remote, fetch
from cdplugin.datasets import amazon_books, benchmarks, multinli, reviews
from tests.support import write_amazon, write_multinli, write_waterbirds

DATA = gzip.compress(bytes(range(256)) * 50)
FAULTS = {
    "dropped": ((200, DATA[:100], len(DATA)), "Connection broken"),
    "dropped without a length": ((200, DATA[:100], None), "truncated"),
    "404": ((404, b"no", 2), "404"),
    "500": ((500, b"no", 2), "500"),
    "page": ((200, b"\n<html>Log in</html>", None), "web page"),
    "wrong bytes": ((200, gzip.compress(b"other"), None), "SHA256"),
}


@pytest.fixture
def server(monkeypatch):
    """Gives its `answers` in turn, repeating the last."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.paths.append(self.path)
            status, body, length = httpd.answers.pop(0) if len(httpd.answers) > 1 else httpd.answers[0]
            self.send_response(status)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.delenv("CDPLUGIN_MIRROR", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.url, httpd.paths = f"http://127.0.0.1:{httpd.server_port}", []
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def remote(server, fault):
    checksum = None if fault == "dropped without a length" else hashlib.sha256(DATA).hexdigest()
    return Remote(f"{server.url}/a.gz", "a.gz", sha256=checksum)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_never_passes_for_data(server, fault):
    server.answers = [FAULTS[fault][0]]
    with pytest.raises(UserError, match=f"(?s){FAULTS[fault][1]}.*by hand and put it at data/a.gz"):
        fetch([remote(server, fault)], Path("data/a.gz"), True)
    assert not [path for path in Path("data").rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_retry_or_a_mirror_gets_past_it(server, fault):
    server.answers = [FAULTS[fault][0], (200, DATA, len(DATA))]
    assert fetch([remote(server, fault)] * 2, Path("a.gz"), True).read_bytes() == DATA


def test_nothing_is_fetched_unasked_and_a_users_mirror_comes_first(server, monkeypatch):
    server.answers = [(200, DATA, None)]
    with pytest.raises(UserError, match="--download"):
        fetch([remote(server, "")], Path("a.gz"), False)
    monkeypatch.setenv("CDPLUGIN_MIRROR", f"{server.url}/lab/")
    fetch([remote(server, "")], Path("a.gz"), True)
    assert server.paths == ["/lab/a.gz"]
    Path("ordinary").touch()
    assert Path("a.gz").stat().st_mode == Path("ordinary").stat().st_mode  # a lab may share its --root_dir


@pytest.mark.parametrize("is_link", [False, True])
def test_an_archive_stays_inside_its_folder(server, is_link):
    buffer, member = io.BytesIO(), tarfile.TarInfo("link" if is_link else "../../../escaped")
    if is_link:
        member.type, member.linkname = tarfile.SYMTYPE, "../../../escaped"
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(member)
    server.answers = [(200, buffer.getvalue(), None)]
    with pytest.raises(UserError, match="outside"):
        fetch([Remote(server.url, "a.tar.gz")], Path("data/set"), True, "metadata.csv")
    assert not Path("escaped").exists() and not Path("data/set").exists()


def test_a_zip_stays_inside_its_folder_too(server):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        zipped.writestr("../../../escaped", ""), zipped.writestr("metadata.csv", "")
    server.answers = [(200, buffer.getvalue(), None)]
    fetch([Remote(server.url, "a.zip")], Path("data/set"), True, "metadata.csv")
    assert list(Path().rglob("escaped")) == [Path("data/set/escaped")]


def test_datasets_download_to_where_they_are_expected(server, monkeypatch):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.add(write_waterbirds(root="source"), "waterbird_complete95_forest2water2")
    server.answers = [(200, buffer.getvalue(), None), (200, Path(write_amazon()).read_bytes(), None)]
    monkeypatch.setitem(benchmarks.MIRRORS, "waterbirds", [Remote(server.url, "birds.tar.gz")])
    monkeypatch.setitem(benchmarks._wilds_class("waterbirds")._versions_dict["1.0"], "download_url", server.url)
    monkeypatch.setattr(reviews, "ADDRESS", server.url)
    assert len(get_dataset("waterbirds", download=True)) == 24
    assert Path("data/waterbirds_v1.0/RELEASE_v1.0.txt").exists()
    assert len(get_dataset("suffix_amazon", download=True, category="Tools", n_per_class=50).get_subset("train")) == 70
    assert server.paths[-1] == "/categoryFiles/Tools.json.gz"


def test_multinli_unpacks_from_its_zip(server, monkeypatch):
    write_multinli("source/multinli_1.0")
    server.answers = [(200, Path(shutil.make_archive("all", "zip", "source")).read_bytes(), None)]
    monkeypatch.setattr(multinli, "REMOTE", Remote(server.url, "multinli_1.0.zip"))
    assert len(get_dataset("multinli", download=True)) == len(get_dataset("multinli")) == 258
    assert len(server.paths) == 1


def test_amazon_books_takes_the_start_of_each_categorys_file(server, monkeypatch):
    books, tools = (
        [f'{{"overall": {1 + i % 2 * 4}, "reviewText": "{kind} {i}"}}\n' for i in range(9000)]
        for kind in ("book", "tool")
    )
    whole = [gzip.compress("".join(lines).encode()) for lines in (books, tools)]
    server.answers = [(200, b"<html>", None), (200, whole[0][:100], None), *((200, body, len(body)) for body in whole)]
    monkeypatch.setattr(reviews, "ADDRESS", server.url)
    monkeypatch.setattr(amazon_books, "_N_REVIEWS", {"Books": 200, "Tools": 200})
    dataset = get_dataset("amazon_books", download=True, n_per_class=100)
    assert server.paths == [f"/categoryFilesSmall/{name}_5.json.gz" for name in ("Books", "Books", "Books", "Tools")]
    assert gzip.decompress(Path("data/amazon_reviews/Books_5_start.json.gz").read_bytes()).decode() == "".join(
        books[:200]
    )
    assert all(dataset.get_input(i).startswith("book") == y for i, y in enumerate(dataset.rows.y))


def test_a_file_that_the_server_lacks_is_asked_for_once(server):
    server.answers = [FAULTS["404"][0]]
    with pytest.raises(UserError, match="404"):
        fetch([remote(server, "404")], Path("a.gz"), True)
    assert len(server.paths) == 1
