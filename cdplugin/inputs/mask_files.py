"""Finds each image's mask: in a column of the table, or under the image's name in a folder."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cdplugin.core.errors import UserError, listing
from cdplugin.files.class_folders import IMAGE_SUFFIXES
from cdplugin.files.tables import Table
from cdplugin.inputs.columns import image_cells


def masks_of_table(table: Table, masks: str, images: Sequence[str | bytes]) -> Sequence[str | bytes]:
    """`table` must have been read with `masks` as an optional column that is kept intact."""
    if table.matches.get(masks):
        column = table.matches[masks][0]
        return image_cells(table.complete([], [column]), column)
    paths = [cell for cell in images if isinstance(cell, str)]
    if len(paths) < len(images):
        raise UserError(f"The images lie within the table, so masks={masks} must be one of its columns, and is not.")
    return masks_in_folder(masks, paths)


def masks_in_folder(folder: str, images: Sequence[str]) -> list[str]:
    """A mask has its image's name with any extension, and may lie in subfolders of the same names."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"masks={folder} is neither a column nor a folder. A folder has a mask named after each image.")
    files: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for directory, _, names in os.walk(root, followlinks=True):
        for path in (Path(directory, name) for name in sorted(names)):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                files[path.relative_to(root).with_suffix("").parts].append(path)
    found = [_mask_of(Path(image), files) for image in images]
    if lacking := [image for image, mask in zip(images, found, strict=True) if mask is None]:
        raise UserError(
            f"{folder} has no mask for {len(lacking):,} of {len(images):,} images, such as {listing(lacking, 2)}. "
            "A mask has the name of its image, with any extension, and lies in the same subfolder or in none."
        )
    owners: dict[Path | None, str] = {}
    for image, mask in zip(images, found, strict=True):
        if os.path.abspath(owner := owners.setdefault(mask, image)) != os.path.abspath(image):
            raise UserError(f"{mask} could be the mask of {owner} or of {image}. Put the masks in the same subfolders.")
    return list(map(str, found))


def _mask_of(image: Path, files: dict[tuple[str, ...], list[Path]]) -> Path | None:
    """The file whose path within the folder is the longest end of the image's path."""
    parts = image.with_suffix("").parts
    for start in range(len(parts)):
        if candidates := files.get(parts[start:]):
            same_name = [path for path in candidates if path.name == image.name]
            if len(candidates) > 1 and not same_name:
                raise UserError(f"{listing(list(map(str, candidates)))} could each be the mask of {image}. Keep one.")
            return (same_name or candidates)[0]
    return None
