"""Downloads that are checked before they get their final name."""

import gzip
import os
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from filelock import FileLock

from cdplugin.core.errors import UserError, first_line
from cdplugin.data.text_files import MAX_LINE_CHARACTERS, check_to_the_end, check_unpacked_size, open_bytes

_RETRIES = 2
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Remote:
    """A file to download, with what is known to check it by."""

    url: str
    name: str  # the file's name here, and on a CDPLUGIN_MIRROR
    size: int | None = None
    sha256: str | None = None
    most_lines: int | None = None  # of a gzipped file of which only the beginning is wanted


def fetch(remotes: Sequence[Remote], target: Path, download: bool, marker: str = "") -> Path:
    """`target`, from the first remote that works unless it is already there.

    With a `marker`, it is the folder within an archive that holds a file of that name.
    """
    wanted = target / marker
    if wanted.exists():
        return target
    if not download:
        raise UserError(
            f"{wanted} does not exist. Add --download, put the data there by hand, or say where it is "
            "with --root_dir (or the dataset's path=... option, where it has one)."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.download")
    with FileLock(f"{scratch}.lock"):  # so that a sweep downloads once
        if wanted.exists():
            return target
        if target.exists() and any(target.iterdir()):
            raise UserError(f"{target} is not empty but lacks {marker}. Complete it, or move it away.")
        shutil.rmtree(scratch, ignore_errors=True)  # left by a killed download
        try:
            by_hand = f"unpack it so that {wanted} exists" if marker else f"put it at {target}"
            file = _download_any(remotes, scratch, by_hand)
            (_unpack(file, scratch / "unpacked", marker) if marker else file).replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return target


def _download_any(remotes: Sequence[Remote], folder: Path, by_hand: str) -> Path:
    import pooch
    import requests

    mirror = os.environ.get("CDPLUGIN_MIRROR", "").rstrip("/")
    mirrored = [(f"{mirror}/{remote.name}", remote) for remote in remotes] if mirror else []
    causes = ""
    for url, remote in [*mirrored, *((remote.url, remote) for remote in remotes)]:
        files = pooch.Pooch(folder, "", {remote.name: remote.sha256}, {remote.name: url}, _RETRIES)
        try:
            return Path(files.fetch(remote.name, downloader=partial(_download, remote)))
        except (requests.RequestException, ValueError, LookupError) as error:
            causes += f"\n  {url}: {first_line(error)}"
    raise UserError(f"The download failed:{causes}\nFetch the file by hand and {by_hand}.")


def _download(remote: Remote, url: str, path: str, _: object) -> None:
    """For pooch, which then compares the checksum, and tries again after a ValueError."""
    import pooch
    import requests

    file = Path(path)
    file.unlink()  # pooch's temporary file may be read by its owner alone
    try:
        if remote.most_lines:
            _download_lines(url, file, remote.most_lines)
        else:
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_SECONDS)(url, path, None)
    except requests.HTTPError as error:
        if error.response.status_code in (401, 403, 404, 410):  # to ask again is of no use
            raise LookupError(str(error)) from None
        raise
    with file.open("rb") as opened:
        start, size = opened.read(512), file.stat().st_size
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise ValueError("the server sent a web page")
    if not size or size != (remote.size or size):
        raise ValueError(f"the server sent {size:,} bytes" + (f", not {remote.size:,}" if remote.size else ""))
    if remote.name.endswith(".zip") and not zipfile.is_zipfile(file):
        raise ValueError("the file is not a whole zip archive")
    if remote.name.endswith(".gz"):
        if not start.startswith(b"\x1f\x8b"):
            raise ValueError("the file is not gzip")
        with open_bytes(file) as stream:
            check_to_the_end(file, stream)


def _download_lines(url: str, file: Path, n_lines: int) -> None:
    import requests
    import urllib3

    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        try:
            with gzip.open(response.raw) as source, gzip.open(file, "wb", compresslevel=1) as target:
                target.writelines(islice(iter(lambda: source.readline(MAX_LINE_CHARACTERS), b""), n_lines))
                if not target.tell():
                    raise EOFError
        except (EOFError, zlib.error, gzip.BadGzipFile, urllib3.exceptions.HTTPError):
            raise ValueError("the server sent no whole gzip file") from None


def _unpack(file: Path, folder: Path, marker: str) -> Path:
    """Nothing is written outside `folder`. pooch's own Untar sees to that only from Python 3.12."""
    folder.mkdir()
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                check_unpacked_size(file, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        elif file.name.endswith(".tar.gz"):
            with tarfile.open(file) as tar:
                tar.extractall(folder, filter="data")
        else:
            file.replace(folder / marker)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"{file.name} cannot be unpacked safely: {error}.") from None
    if not (found := min(folder.rglob(marker), key=lambda path: len(path.parts), default=None)):
        raise UserError(f"{file.name} does not hold {marker}, so it is not the expected data.")
    return found.parent
