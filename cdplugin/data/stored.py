"""The names and the version of what runs and sweeps store (docs/formats.md). Later releases must open all of it."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from cdplugin.core.errors import UserError

FORMAT = 2

RESULTS = "results.json"
SETTINGS = "run.json"
CHECKPOINT = "resume.pt"
ATTRIBUTES = "attributes.pt"
GROUPS = "groups.pt"
FAILURE = "failure.txt"
LOG = "log.txt"
OUTPUT = "output.txt"
PREDICTIONS = "predictions"  # a folder, which also holds the next three
SCHEMA = "schema.json"
FLIPPED_PAIRS = "flipped_pairs.json"
MISTAKES = "mistakes.json"
STAGES = "stages"  # a folder of numbered runs, each of which also holds the next
STAGE_OUTPUTS = "stage.pt"
FEATURE_CACHE = "feature_cache"  # a folder in --root_dir
MANIFEST = "sweep.json"
HARNESS_RECORD = "cdplugin"  # among the hparams of a run of our algorithm in DomainBed or SubpopBench
SET_ASIDE = ".damaged"  # in a sweep's folder, what is left of runs that had to be made again
# With "format", these keys tell a record of ours from another program's file of that name.
_KEYS = {RESULTS: {"config", "best_epoch"}, SETTINGS: {"config", "fingerprint"}, MANIFEST: {"title", "runs"}}


def check_format(owner: object, version: object, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise UserError(f"{owner} has format {version!r}, and this cdplugin reads up to {newest}. Upgrade cdplugin.")


def read_versioned_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content["format"]
    except (KeyError, TypeError):
        raise UserError(f"{path} is not a cdplugin file: it states no format.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a whole cdplugin file ({error}).") from None
    check_format(path, version)
    return content


def start_of(path: Path) -> bytes:
    """A file's first bytes; none if there is no such file."""
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError:
        return b""


def is_our_json(path: Path) -> bool:
    """Whether this run.json, results.json or sweep.json is a whole record of cdplugin's."""
    content = _parsed(path)
    return isinstance(content, dict) and content.keys() >= {"format", *_KEYS[path.name]}


def is_damaged_json(path: Path) -> bool:
    return path.is_file() and _parsed(path) is None


def is_cut_short(path: Path) -> bool:
    """Whether it is damaged, and begins as each of our records does."""
    return bool(re.match(rb'{\n "format": \d+,\n', start_of(path))) and is_damaged_json(path)


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


_NAME = re.compile(
    r"(?P<dataset>.+?)_(?:split[:-](?P<split>\w+?)_)?(?P<unit>seed|fold)[:-](?P<replicate>\w+?)"
    r"_epoch[:-](?P<epoch>best|last|\d+)_(?P<ending>model\.pth|pred\.csv|pred\.pth)"
)


class EpochFile(NamedTuple):
    """A model, or with `split` that split's predictions."""

    path: Path
    dataset: str
    split: str | None
    unit: str  # "seed", or "fold" in WILDS's poverty dataset
    replicate: str
    epoch: str
    ending: str

    @property
    def wilds_name(self) -> str:
        split = f"split:{self.split}_" if self.split else ""
        return f"{self.dataset}_{split}{self.unit}:{self.replicate}_epoch:{self.epoch}_{self.ending}"

    def is_of(self, dataset: str, seed: int) -> bool:
        return self.dataset == dataset and (self.unit == "fold" or self.replicate == str(seed))


def epoch_files(folder: Path) -> list[EpochFile]:
    found = ((path, _NAME.fullmatch(path.name)) for path in sorted(folder.glob("*_epoch*")))
    return [EpochFile(path, **match.groupdict()) for path, match in found if match and path.is_file()]


def without_colons(name: str) -> str:
    return name.replace(":", "-")


def allows_colons(folder: Path) -> bool:
    """exFAT refuses a colon. NTFS accepts one, but hides the content inside a file named by what comes before it."""
    stem = f".probe{os.getpid()}"
    probe = folder / f"{stem}:colon"
    try:
        probe.write_bytes(b"")
    except OSError:
        return False
    listed = [name for name in os.listdir(folder) if name.startswith(stem)]
    for name in listed:
        (folder / name).unlink()
    return listed == [probe.name]
