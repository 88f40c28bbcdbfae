"""Where a model's files are. A model that is whole on disk never causes a network request."""

import json
from pathlib import Path

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown

MODULES = "modules.json"  # of a sentence-transformers model
_SETTINGS = ["*.json", "*.txt", "*.model"]
_CHAT_TEMPLATE = "*.jinja"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, revision: str | None = None) -> Path:
    if Path(name).expanduser().is_dir():
        if not (Path(name).expanduser() / "config.json").is_file():
            raise UserError(f"The folder {name} has no config.json, so it is not a saved model.")
        return Path(name).expanduser()
    from huggingface_hub import try_to_load_from_cache

    cached = None
    try:
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            cached = Path(config).parent
            if _has_weights(cached) and _has_preprocessing(cached):
                return cached
        if _has_weights(folder := _download(name, revision)):
            return folder
        cause = "it has no whole PyTorch weights"
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if cached and _has_weights(cached):  # offline, and loading will name whatever it cannot do without
            return cached
        cause = type(error).__name__
    if cached or revision:
        what = f"The copy of {name} in {cached} is incomplete, and" if cached else f"The revision {revision} of {name}"
        raise UserError(f"{what} could not be fetched ({cause}).")
    hint = f"Any folder, torchvision or timm name, or Hugging Face model also works, but this one failed ({cause})."
    raise unknown("model", name, registry.models.targets, f"{hint} {registry.OWN_CODE_HINT['model']}")


def _download(name: str, revision: str | None) -> Path:
    """Fetches what the cache lacks or holds damaged."""
    from huggingface_hub import hf_hub_download, snapshot_download

    # One file settles the commit, so that all others come from it.
    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    for file in folder.glob(_WEIGHTS[0]):
        if not _is_whole(file):
            hf_hub_download(name, file.name, revision=folder.name, force_download=True)
    for weights in _WEIGHTS:
        snapshot_download(name, revision=folder.name, allow_patterns=[*_SETTINGS, _CHAT_TEMPLATE, weights])
        if _has_weights(folder):
            break
    for optional in ("tokenizer_config.json", MODULES):
        if not (folder / optional).is_file():
            _absence_mark(folder, optional).parent.mkdir(parents=True, exist_ok=True)
            _absence_mark(folder, optional).touch()
    return folder


def _has_weights(folder: Path) -> bool:
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else {single}
        if all(_is_whole(folder / name) for name in names):
            return True
    return False


def _is_whole(weights: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    if weights.suffix != ".safetensors":
        return weights.is_file()
    try:
        with safe_open(weights, "numpy"):  # compares the file's size with its header
            return True
    except (SafetensorError, OSError):
        return False


def _has_preprocessing(folder: Path) -> bool:
    """Whether an earlier download, ours or another program's, also left the tokenizer or the image processor."""

    def has(*patterns: str) -> bool:
        return all(any(file.is_file() for file in folder.glob(pattern)) for pattern in patterns)

    config = json.loads((folder / "config.json").read_bytes())
    if "architecture" in config:  # timm's, which says all in this file
        return True
    if "vocab_size" not in config:
        return has("*processor_config.json")
    has_vocabulary = has("tokenizer.json") or has("vocab.txt") or has("vocab.json", "merges.txt") or has("*.model")
    # It says whether to keep letter case, among other things, but old models have none.
    return has_vocabulary and (has("tokenizer_config.json") or _absence_mark(folder, "tokenizer_config.json").exists())


def has_file(folder: Path, name: str) -> bool:
    """A hub snapshot that another program began fetches the file if the model has one, with all its settings."""
    if (folder / name).is_file() or not commit_of(folder) or _absence_mark(folder, name).exists():
        return (folder / name).is_file()
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    model = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    try:
        hf_hub_download(model, name, revision=folder.name, cache_dir=folder.parents[2])
        snapshot_download(model, revision=folder.name, cache_dir=folder.parents[2], allow_patterns=_SETTINGS)
    except RemoteEntryNotFoundError:
        return False
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(f"The hub could not be asked for {name} of {model} ({type(error).__name__}).") from None
    return True


def _absence_mark(folder: Path, name: str) -> Path:
    """How the hub's cache remembers that a model has no such file."""
    return folder.parent.parent / ".no_exist" / folder.name / name


def commit_of(folder: Path) -> str | None:
    """A hub snapshot is named by its commit."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_snapshot else None
