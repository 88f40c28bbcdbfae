"""Downloads that are checked before they get their final name."""

import gzip
import logging
import os
import shutil
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock

from cdplugin.core.errors import UserError
from cdplugin.data.text_files import MAX_LINE_CHARACTERS, check_to_the_end, check_unpacked_size, file_digest, open_bytes

ATTEMPTS = 3
FIRST_PAUSE_SECONDS = 2.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    """A file to download, with what is known to check it by."""

    url: str
    name: str  # the file's name here, and on a CDPLUGIN_MIRROR
    size: int | None = None
    sha256: str | None = None
    most_lines: int | None = None  # of a gzipped file of which only the beginning is wanted


def fetch_file(remotes: Sequence[Remote], target: Path, download: bool) -> Path:
    """`target`, downloaded from the first remote that works unless it is already there."""
    if not target.exists():
        _require_permission(target, download)
        with _locked(target) as scratch:
            if not target.exists():
                _download_any(remotes, scratch, f"put it at {target}").replace(target)
    return target


def fetch_folder(
    remotes: Sequence[Remote], target: Path, marker: str, download: bool, stamp: str | None = None
) -> Path:
    """The folder that holds the file `marker`, unpacked to `target`, with an empty file `stamp` in it."""
    if not (target / marker).exists():
        _require_permission(target / marker, download)
        if target.exists() and any(target.iterdir()):
            raise UserError(f"{target} is not empty but lacks {marker}. Complete it, or move it away.")
        with _locked(target) as scratch:
            if not (target / marker).exists():
                file = _download_any(remotes, scratch, f"unpack it so that {target / marker} exists")
                _unpack(file, scratch / "unpacked", marker).replace(target)
    if stamp and not (target / stamp).exists():
        with suppress(OSError):  # only WILDS's own scripts need it, and the data may be read-only
            (target / stamp).touch()
    return target


def _require_permission(target: Path, download: bool) -> None:
    if not download:
        raise UserError(
            f"{target} does not exist. Add --download, put the data there by hand, or say where it is "
            "with --root_dir (or the dataset's path=... option, where it has one)."
        )


@contextmanager
def _locked(target: Path) -> Iterator[Path]:
    """A scratch folder beside `target`, for one process at a time: a sweep downloads once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.download")
    with FileLock(f"{scratch}.lock"):
        shutil.rmtree(scratch, ignore_errors=True)  # left by a killed download
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch)


def _download_any(remotes: Sequence[Remote], folder: Path, by_hand: str) -> Path:
    import pooch
    import requests

    mirror = os.environ.get("CDPLUGIN_MIRROR", "").rstrip("/")
    mirrored = [(f"{mirror}/{remote.name}", remote) for remote in remotes] if mirror else []
    failures = {}
    for url, remote in [*mirrored, *((remote.url, remote) for remote in remotes)]:
        file = folder / remote.name
        for attempt in range(ATTEMPTS):
            time.sleep(FIRST_PAUSE_SECONDS * attempt)
            log.info("Downloading %s", url)
            try:
                if remote.most_lines:
                    _download_lines(url, file, remote.most_lines)
                else:
                    pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=60)(url, str(file), None)
                _check(file, remote)
                return file
            except requests.HTTPError as error:
                status = error.response.status_code
                failures[url] = f"HTTP {status}"
                if status < 500 and status != 429:
                    break
            except requests.RequestException as error:
                failures[url] = f"the connection failed ({type(error).__name__})"
            except UserError as error:
                failures[url] = str(error)
    causes = "".join(f"\n  {url}: {cause}" for url, cause in failures.items())
    raise UserError(f"The download failed:{causes}\nFetch the file by hand and {by_hand}.")


def _download_lines(url: str, file: Path, n_lines: int) -> None:
    import requests
    import urllib3

    with requests.get(url, stream=True, timeout=60) as response:
        response.raise_for_status()
        try:
            with gzip.open(response.raw) as source, gzip.open(file, "wb", compresslevel=1) as target:
                target.writelines(islice(iter(lambda: source.readline(MAX_LINE_CHARACTERS), b""), n_lines))
                if not target.tell():
                    raise EOFError
        except (EOFError, zlib.error, gzip.BadGzipFile, urllib3.exceptions.HTTPError):
            raise UserError("the server sent no whole gzip file") from None


def _check(file: Path, remote: Remote) -> None:
    with file.open("rb") as opened:
        start = opened.read(512)
    size = file.stat().st_size
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UserError("the server sent a web page")
    if not size or size != (remote.size or size):
        raise UserError(f"the server sent {size:,} bytes" + (f", not {remote.size:,}" if remote.size else ""))
    if remote.sha256 and file_digest(file) != remote.sha256:
        raise UserError("the checksum is wrong")
    if remote.name.endswith(".zip") and not zipfile.is_zipfile(file):
        raise UserError("the file is not a whole zip archive")
    if remote.name.endswith(".gz"):
        if not start.startswith(b"\x1f\x8b"):
            raise UserError("the file is not gzip")
        with open_bytes(file) as stream:
            check_to_the_end(file, stream)


def _unpack(file: Path, folder: Path, marker: str) -> Path:
    folder.mkdir()

    def check_names(names: list[str]) -> None:
        for name in names:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise UserError(f"{file.name} would write outside its folder ({name!r}); it was not unpacked.")

    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                check_names(zipped.namelist())
                check_unpacked_size(file, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        elif file.name.endswith(".tar.gz"):
            with tarfile.open(file) as tar:
                check_names(tar.getnames())
                tar.extractall(folder, filter="data")
        else:
            file.replace(folder / marker)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"{file.name} cannot be unpacked safely: {error}.") from None
    found = sorted(folder.rglob(marker), key=lambda path: len(path.parts))
    if not found:
        raise UserError(f"{file.name} does not hold {marker}, so it is not the expected data.")
    return found[0].parent
