"""resume.pt, the one commit point. Every other file of a run is derived from it."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from cdplugin.core.errors import UserError
from cdplugin.core.options import PER_STEP_SCHEDULES
from cdplugin.core.rows import Rows
from cdplugin.data.stored import CHECKPOINT, FORMAT, check_format
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.hosts.builtin.wilds_files import Row
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.history import History
from cdplugin.runs.upgrade import seen_of
from cdplugin.runs.weights import check_whole, load_tensors, save_tensors
from cdplugin.training.refitting import Head


@dataclass
class Progress:
    """Where the loop is, beyond the finished epochs that `History` holds."""

    batch: int = 0  # batches done in the epoch under way
    seen: list[Seen] = field(default_factory=list)
    tables: dict[str, list[Row]] = field(default_factory=dict)
    refitted_head: Head = field(default_factory=dict)

    def all_seen(self) -> Seen:
        self.seen = [Seen(*map(torch.cat, zip(*self.seen, strict=True)))]
        return self.seen[0]


def save_checkpoint(folder: RunFolder, learner: Learner, history: History, progress: Progress) -> None:
    """All processes must call this together."""
    position = {**vars(progress), "seen": [list(progress.all_seen())] if progress.seen else []}
    state: dict[str, Any] = {"format": FORMAT, **learner.state_dict(), "history": vars(history), "progress": position}
    if len(history.epochs) == learner.config.n_epochs and learner.config.scheduler in PER_STEP_SCHEDULES:
        # No epoch can be added to such a schedule, and Adam's state is twice the size of the model.
        state["optimizer"] = {**state["optimizer"], "state": {}}
    learner.processes.on_main(lambda: save_tensors(folder.path / CHECKPOINT, state))


def read_checkpoint(folder: RunFolder) -> dict[str, Any]:
    """Refuses one that cannot be continued."""
    path = folder.path / CHECKPOINT
    state = load_tensors(path)
    check_format(path, state.get("format"))
    if "progress" not in state:
        raise UserError(f"{path} was written under --wilds_dir. Resume it there.")
    history = History(**state["history"])
    is_best_written_again = state["progress"]["batch"] == 0 and history.best_epoch == len(history.epochs) - 1
    if not is_best_written_again and os.path.exists(best := folder.model_file("best")):
        check_whole(best)  # it may well be the run's result
    return state


def restored_progress(state: dict[str, Any], rows: Rows, device: torch.device) -> Progress:
    seen = [Seen(*(tensor.to(device) for tensor in part)) for part in seen_of(state, rows)]
    return Progress(**{**state["progress"], "seen": seen})
