"""The names and the version of what runs and sweeps store (docs/formats.md). Later releases must open all of it."""

import json
from pathlib import Path
from typing import Any

from cdplugin.errors import UserError

FORMAT = 1

RESULTS = "results.json"
SETTINGS = "run.json"
CHECKPOINT = "resume.pt"
FAILURE = "failure.txt"
OUTPUT = "output.txt"
PREDICTIONS = "predictions"  # a folder, which also holds the next two
SCHEMA = "schema.json"
FLIPPED_PAIRS = "flipped_pairs.json"
MANIFEST = "sweep.json"


def check_format(owner: object, version: object, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise UserError(f"{owner} has format {version!r}, and this cdplugin reads up to {newest}. Upgrade cdplugin.")


def read_versioned_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a whole cdplugin file ({type(error).__name__}: {error}).") from None
    check_format(path, version)
    return content
