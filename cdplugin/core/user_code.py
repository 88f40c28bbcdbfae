"""A user's own module or file: loading a name from it, and knowing it by its content."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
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


_NEVER_OWN = {"cdplugin", "wilds", "__main__", *sys.stdlib_module_names}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def code_digest(module: str, file: Path | None = None) -> str | None:
    """Of a module that has been imported, or of a loose `file`. Where they lie does not count.

    None for a module without a source file, and for one of ours. A file that imports no other has its own digest.
    """
    package = None if file else module.partition(".")[0]
    folders = [file.parent, Path.cwd()] if file else []
    start = file or _source(module, folders, package)
    if start is None:
        return None
    found, waiting = {start}, [(module, start)]
    while waiting:
        name, path = waiting.pop()
        for imported in _imports(path.read_bytes(), name if path.stem == "__init__" else name.rpartition(".")[0]):
            if (source := _source(imported, folders, package)) and source not in found:
                found.add(source)
                waiting.append((imported, source))
    others = sorted(hashlib.sha256(path.read_bytes()).digest() for path in found - {start})
    return hashlib.sha256(b"".join([start.read_bytes(), *others])).hexdigest()[:8]


def _source(module: str, folders: list[Path], package: str | None) -> Path | None:
    """The module's file, if it is the user's. Of installed libraries, only `package` is."""
    top, *rest = module.split(".")
    if top in _NEVER_OWN or not all(map(str.isidentifier, (top, *rest))):
        return None
    for place in [*(folder / top for folder in folders), *_places(top)]:
        is_library = not _LIBRARY_FOLDERS.isdisjoint(place.parts) and place.parent not in folders and top != package
        if is_library or (place.parent / "configs" / "supported.py").exists():  # a checkout's script is on the path
            continue
        for path in (place.joinpath(*rest, "__init__.py"), place.joinpath(*rest).with_suffix(".py")):
            if path.is_file():
                return path.resolve()
    return None


def _places(top: str) -> list[Path]:
    """Where Python finds a top-level module or package, without any suffix. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if (spec := find_spec(top)) and spec.submodule_search_locations:
            return list(map(Path, spec.submodule_search_locations))
        if spec and spec.origin:
            return [Path(spec.origin).with_suffix("")]
    return []


@lru_cache(maxsize=1024)
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    """Every name that may be a module which the source imports, at any depth of its functions."""
    with suppress(SyntaxError, ValueError):  # which its import will say, if it is ever reached
        return tuple({name for node in ast.walk(ast.parse(source)) for name in _imported_by(node, package)})
    return ()


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from (alias.name, alias.name.partition(".")[0])
    elif isinstance(node, ast.ImportFrom):
        above = [package.rsplit(".", node.level - 1)[0]] if node.level else []
        module = ".".join(filter(None, [*above, node.module]))
        yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        called, name = getattr(node.func, "attr", getattr(node.func, "id", None)), str(node.args[0].value)
        if called in ("import_module", "__import__"):
            yield package + name if name.startswith(".") else name
