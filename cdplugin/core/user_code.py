"""Loading a function or a class from a user's own module or file."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError


def import_named(target: str, folder: Path | None = None) -> Any:
    """The object named `module:attribute`. The module may lie in `folder`, by default the working directory."""
    module, _, attribute = target.partition(":")
    place = str(folder or os.getcwd())
    if place not in sys.path:  # it stays there during a run, since loader workers import the module again
        sys.path.append(place)
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(f"Cannot load {target!r} as module:name: {error}.") from None


def loose_file(target: str) -> Path | None:
    """The file that `folder/file.py:Name` or `folder.file:Name` means, unless it belongs to a package."""
    module = target.rpartition(":")[0]
    if module.endswith(".py"):
        return Path(module).expanduser().resolve()
    file = Path(module.replace(".", "/") + ".py").resolve()
    is_in_a_package = "." in module and file.with_name("__init__.py").exists()
    return file if file.is_file() and not is_in_a_package else None


def import_from_file_or_module(target: str) -> Any:
    """A loose file is imported under its own name, since its folder's name may be taken: WILDS has `examples`."""
    file = loose_file(target)
    if file is None:
        return import_named(target)
    if not file.is_file():
        raise UserError(f"Cannot load {target!r}: {file} does not exist.")
    taken = sys.modules[file.stem].__spec__ if file.stem in sys.modules else find_spec(file.stem.partition(".")[0])
    if taken is not None and Path(taken.origin or "").resolve() != file:
        raise UserError(f"Cannot load {target!r}: another module is named {file.stem} already. Rename the file.")
    return import_named(f"{file.stem}:{target.rpartition(':')[2]}", file.parent)
