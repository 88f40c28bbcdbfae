"""Images or texts that are sorted into folders, as a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError
from cdplugin.data.formats.source import Numbered, Reading, Source
from cdplugin.data.records import Records, folded
from cdplugin.data.text_files import TextFile

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_FILE_COLUMN = ("file_name", "filename", "img_filename", "file", "path", "image")


def open_class_folders(root: Path, files: list[Path], metadata: Sequence[Path]) -> Source:
    """The columns are `image` or `text`, `folder_1` and so on from the top, and those of the `metadata` tables.

    With one level of folders and no such column there, `label` is that folder too.
    """
    names = [file.relative_to(root) for file in files]
    depth = max(len(name.parts) for name in names) - 1
    described = _described(root, files, metadata)
    is_text = files[0].suffix.lower() == ".txt"
    levels = {f"folder_{level + 1}": level for level in range(depth)}
    if depth == 1:
        levels["label"] = 0
    source = "text" if is_text else "image"
    further = list(dict.fromkeys(key for cells in described.values() for key in cells if folded(key) != source))
    levels = {name: level for name, level in levels.items() if name not in map(folded, further)}

    def rows(wanted: Sequence[int]) -> Numbered:
        for number, (file, name) in enumerate(zip(files, names, strict=True), 1):
            folders, cells = name.parts[:-1], described.get(os.path.abspath(file), {})
            own = [folders[level] if level < len(folders) else None for level in levels.values()]
            content = "".join(TextFile(file).lines()) if is_text and 0 in wanted else name.as_posix()
            yield number, [content, *own, *map(cells.get, further)]

    return Source(str(root), [source, *levels, *further], rows, "file")


def _described(root: Path, files: list[Path], metadata: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """By file, its cells in a table such as metadata.csv, whose paths start from its own folder."""
    described, known = {}, set(map(os.path.abspath, files))
    for table in metadata:
        if not table.is_relative_to(root) and not root.is_relative_to(table.parent):
            continue  # another split's
        records = Records(table, [_FILE_COLUMN], reading=Reading(finds_every_key=True))
        header = records.source.header
        for number, (name,), cells in records.with_cells(range(len(header))):
            file = os.path.abspath(table.parent / name.replace("\\", "/"))
            if name and not os.path.isfile(file):
                raise UserError(f"{records.where(number)}: {name} does not exist. Paths start from {table.parent}.")
            if file in described:
                raise UserError(f"{records.where(number)}: {name} is listed for the second time. Remove one.")
            if file in known:
                described[file] = {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()}
    return described
