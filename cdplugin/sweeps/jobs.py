"""One run of a sweep. Workers import this, so it must not import wilds: a run may need its checkout's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdplugin.runs.flags import arguments_of


@dataclass(frozen=True)
class Job:
    """`flags` are those that the sweep sets. The name hashes them, so a new flag or default changes no name."""

    name: str
    flags: dict[str, Any]

    def arguments(self, sweep_folder: Path) -> list[str]:
        return [*arguments_of(self.flags), f"--log_dir={sweep_folder / self.name}", "--resume"]
