"""Where a model's files are. A model that is whole on disk never causes a network request."""

import logging
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "[1-9]_*/*"]  # the last are sentence-transformers' modules
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first kind that a model has
_left_incomplete: set[Path] = set()  # asked about once, since the client waits long for a hub that is out of reach
log = logging.getLogger(__name__)


def model_folder(name: str, revision: str | None = None) -> Path:
    if (local := Path(name).expanduser()).is_dir():
        if not (local / "config.json").is_file():
            raise UserError(f"The folder {name} has no config.json, so it is not a saved model.")
        return local
    from huggingface_hub import try_to_load_from_cache

    cached, cause = None, "it has no config.json with PyTorch weights"
    try:
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            cached = Path(config).parent
        if cached and cached in _left_incomplete:
            return cached
        for weights in _WEIGHTS:
            folder = _snapshot(name, revision, [*_SMALL_FILES, weights], bool(cached and _is_damaged(cached)))
            if _is_usable(folder):
                return folder
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = type(error).__name__
    if cached and _is_usable(cached):  # loading will name whatever it cannot do without
        log.info("The hub could not complete the copy of %s (%s), so it is used as it is.", name, cause)
        _left_incomplete.add(cached)
        return cached
    if cached or revision:
        what = f"The copy of {name} in {cached} is incomplete, and" if cached else f"The revision {revision} of {name}"
        raise UserError(f"{what} could not be fetched ({cause}).")
    hint = f"Any folder, torchvision or timm name, or Hugging Face model also works, but this one failed ({cause})."
    raise unknown("model", name, registry.models.targets, hint)


def commit_of(folder: Path) -> str | None:
    """A hub snapshot is named by its commit."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_snapshot else None


def _snapshot(name: str, revision: str | None, wanted: list[str], is_damaged: bool) -> Path:
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    if not is_damaged:
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            get_cached_repo_tree(name, revision=revision)  # without this list of its files, any copy passes for whole
            return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, local_files_only=True))
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, force_download=is_damaged))
    get_cached_repo_tree(name, revision=revision)  # still unknown if the hub was out of reach
    return folder


def _is_usable(folder: Path) -> bool:
    has_weights = any(any(folder.glob(weights)) for weights in _WEIGHTS)
    return has_weights and (folder / "config.json").is_file() and not _is_damaged(folder)


def _is_damaged(folder: Path) -> bool:
    try:
        for file in folder.glob(_WEIGHTS[0]):
            safe_open(file, "numpy")  # compares the file's size with its header
    except (SafetensorError, OSError):
        return True
    return False
