"""Where a model's files are. A model that is already on disk never causes a network request."""

import hashlib
from pathlib import Path

from cdplugin import registry
from cdplugin.errors import UserError, unknown
from cdplugin.files.text import file_digest

_SETTINGS = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str) -> Path:
    if Path(name).expanduser().is_dir():
        if not (Path(name).expanduser() / "config.json").is_file():
            raise UserError(f"The folder {name} has no config.json, so it is not a saved model.")
        return Path(name).expanduser()
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _is_complete(Path(config).parent):
            return Path(config).parent
        for weights in _WEIGHTS:
            folder = Path(snapshot_download(name, allow_patterns=[*_SETTINGS, weights]))
            if any(folder.glob(weights)):
                return folder
        cause = "it has no PyTorch weights"
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        cause = type(error).__name__
    hint = f"Any folder, torchvision or timm name, or Hugging Face model also works, but this one failed ({cause})."
    raise unknown("model", name, registry.models.targets, hint)


def _is_complete(folder: Path) -> bool:
    """Whether an earlier download, ours or another program's, left all that loading needs."""
    has_weights = any(any(folder.glob(weights)) for weights in _WEIGHTS)
    reads_text = "vocab_size" in (folder / "config.json").read_text(encoding="utf-8")
    has_tokenizer = any(any(folder.glob(files)) for files in ("tokenizer.json", "vocab.*", "*.model"))
    return has_weights and (has_tokenizer or not reads_text)


def folder_identity(folder: Path) -> str:
    """A hub snapshot is named by its commit; any other folder is known by its content."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.name
    files = sorted(file for pattern in (*_SETTINGS, *_WEIGHTS) for file in folder.glob(pattern))
    return hashlib.sha256("".join(file.name + file_digest(file) for file in files).encode()).hexdigest()
