"""The files that WILDS's script saves and loads by itself."""

import os
from pathlib import Path
from typing import Any

from cdplugin.runs.folder import RunFolder
from cdplugin.runs.weights import check_whole, save_tensors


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
