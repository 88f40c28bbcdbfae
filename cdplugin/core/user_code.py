"""A user's own module or file: loading a name from it, and knowing it by its content."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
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


def bare_name(name: str) -> str:
    """Of module:attribute the attribute, since a module has many spellings, and is known by its content."""
    return name.rpartition(":")[2]


def stored_function(target: str, digest: object, run_folder: Path) -> str:
    """Where the function that a run names is now, if it is unchanged and may be imported.

    A run may come from anyone, so code that came along with it is imported only for a user who works beside it.
    """
    module, _, name = target.rpartition(":")
    path = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py").expanduser()
    module, run_folder = path.stem if module.endswith(".py") else module, run_folder.resolve()
    known = _source(module, [], None) if module in sys.modules else None  # the user has imported it already
    if known and "." in module and code_digest(own_files(module)) == digest:
        return target
    places = [known, *((folder / path).resolve() for folder in (Path.cwd(), *run_folder.parents))]
    if not (files := [file for file in places if file and file.is_file()]):
        raise UserError(f"This run needs {path} for its model. Put it back from the sources in the run's run.json.")
    file = next((file for file in files if code_digest(own_files(module, file)) == digest), None)
    if file is None and "." in module and files[0].with_name("__init__.py").exists():
        raise UserError(f"This run's model is in the package module {module}. Import that first, unchanged.")
    if file is None:
        raise UserError(
            f"{files[0]} has changed since this run was trained, or a module that it imports has. Restore it from the "
            "sources in the run's run.json, or train again."
        )
    shared = Path(os.path.commonpath([file, run_folder]))
    is_a_library = file.stem in _NEVER_OWN or not _LIBRARY_FOLDERS.isdisjoint(file.parts)
    if file != known and (is_a_library or not Path.cwd().is_relative_to(shared)):
        raise UserError(f"This run's model is code in {file}. If you trust it, work from {shared}, or import it first.")
    return f"{file}:{name}"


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


def code_digest(files: Sequence[Path]) -> str | None:
    """Of `own_files`. Where they lie does not count, and a file that imports no other has its own digest."""
    if not files:
        return None
    others = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files[1:])
    return hashlib.sha256(b"".join([files[0].read_bytes(), *others])).hexdigest()[:8]


def own_files(module: str, file: Path | None = None) -> list[Path]:
    """That of a module that has been imported, or a loose `file`, and then those of the user's that it imports.

    A module without a source file has none, and nor has one of ours.
    """
    package = None if file else module.partition(".")[0]
    folders = [file.parent, Path.cwd()] if file else []
    start = file or _source(module, folders, package)
    if start is None:
        return []
    found, waiting = {start}, [(module, start)]
    while waiting:
        name, path = waiting.pop()
        for imported in _imports(path.read_bytes(), name if path.stem == "__init__" else name.rpartition(".")[0]):
            if (source := _source(imported, folders, package)) and source not in found:
                found.add(source)
                waiting.append((imported, source))
    return [start, *sorted(found - {start})]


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
