"""The names that WILDS gives a run's models and predictions. They hold colons, which not every disk allows."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_IN_PLACE_OF_COLON = "-"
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
    return name.replace(":", _IN_PLACE_OF_COLON)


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
