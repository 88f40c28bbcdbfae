"""The files that WILDS's script saves and loads, and the resume.pt that holds what they leave out."""

import copy
import os
from pathlib import Path
from typing import Any

from cdplugin.data.stored import FORMAT, check_format
from cdplugin.hosts.wilds.our_algorithm import OurAlgorithm
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.history import History
from cdplugin.runs.scoring import Scorer
from cdplugin.runs.upgrade import history_of
from cdplugin.runs.weights import check_whole, load_tensors, save_tensors
from cdplugin.training.hooks import requires_of


class FilePrefix(str):
    """WILDS adds "epoch:best_model.pth" and the like to this, and gets a path that the folder's disk allows."""

    folder: RunFolder

    def __add__(self, ending: str) -> str:
        name = Path(f"{self}{ending}").name
        if name.endswith("_pred"):  # its suffix is added later
            return str(self.folder.file_named(f"{name}.csv").with_suffix(""))
        return str(self.folder.file_named(name))


def save_model(algorithm: Any, epoch: int, best_val_metric: float, path: str) -> None:
    """WILDS's content, written atomically."""
    content = {"algorithm": algorithm.state_dict(), "epoch": epoch, "best_val_metric": float(best_val_metric)}
    save_tensors(Path(path), content)


def check_models_to_load(folder: RunFolder) -> None:
    """WILDS would load a damaged file without a word."""
    config = folder.config
    paths = [config.checkout_flags.get(name) for name in ("pretrained_model_path", "teacher_model_path")]
    if config.eval_only:
        paths.append(folder.model_file("best" if config.eval_epoch is None else config.eval_epoch))
    elif config.resume:
        paths += [folder.model_file("last"), folder.model_file("best")]
    for path in paths:
        if path and os.path.isfile(path):
            check_whole(Path(path))


_STATE_OF_THEIRS = ("group_weights", "update_count")  # groupDRO's and IRM's, which are plain attributes


class Record:
    """Every epoch's scores, and the state of the algorithm: `ours`, or else WILDS's own, `theirs`."""

    def __init__(self, path: Path, theirs: Any, ours: OurAlgorithm | None) -> None:
        self.history = History()
        self._path, self._theirs, self._ours = path, theirs, ours
        self._states: dict[int, dict[str, Any]] = {}  # by epoch

    def keep_algorithm(self, epoch: int) -> None:
        """Before WILDS saves its model. A kill may come between the two, so the previous epoch's is kept too."""
        if self._ours is not None:
            state = self._ours.state_dict()
        else:
            state = {name: getattr(self._theirs, name) for name in _STATE_OF_THEIRS if hasattr(self._theirs, name)}
        if state:
            previous = {e: kept for e, kept in self._states.items() if e == epoch - 1}
            self._states = previous | {epoch: copy.deepcopy(state)}
            self.save()

    def save(self) -> None:
        if self._ours is not None:
            self.history.note_requires(requires_of(self._ours.algorithm))
        save_tensors(self._path, {"format": FORMAT, "history": vars(self.history), "algorithm_by_epoch": self._states})

    def restore(self, epoch: int, device: Any, scorer: Scorer) -> None:
        """To the end of `epoch`, as far as the file tells."""
        if not self._path.exists():
            return
        content = load_tensors(self._path)
        check_format(self._path, content.get("format"))
        self.history = History(**history_of(content, scorer.config.as_stored(), scorer.dataset.notes))
        self._states = content.get("algorithm_by_epoch", {})
        if epoch not in self._states:
            return
        if self._ours is not None:
            self._ours.load_state_dict(self._states[epoch])
        else:
            for name, value in self._states[epoch].items():
                setattr(self._theirs, name, value.to(device) if hasattr(value, "to") else value)
