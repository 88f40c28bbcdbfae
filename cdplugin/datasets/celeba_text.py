"""CelebA as its authors publish it, in text files. WILDS's class reads the same tables as CSV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from cdplugin.core.errors import UserError
from cdplugin.data.formats.delimited import ROW_NAME
from cdplugin.data.tables import Table

IMAGES = "img_align_celeba"
_ATTRIBUTES, _PARTITION = "list_attr_celeba", "list_eval_partition"
_USED = ["Blond_Hair", "Male"]


def original_folder(root_dir: str) -> Path | None:
    root = Path(root_dir)
    folders = (root / name for name in ("celebA_v1.0", "celeba", "celebA", "CelebA", "."))
    return next((folder for folder in folders if _find(folder, "Anno", f"{_ATTRIBUTES}.txt").is_file()), None)


def parent_of_images(folder: Path) -> Path:
    images = _find(folder, "Img", IMAGES)
    if not images.is_dir():
        raise UserError(f"{folder} has no folder {IMAGES}. Unpack {IMAGES}.zip there.")
    return images if (images / IMAGES).is_dir() else images.parent  # some programs unpack it into itself


@contextmanager
def as_csv_files(folder: Path) -> Iterator[Path]:
    """A scratch folder with the two tables as WILDS has them."""
    attributes = Table.read(_find(folder, "Anno", f"{_ATTRIBUTES}.txt"), [(ROW_NAME, "image_id"), *_USED])
    partition_file = _find(folder, "Eval", f"{_PARTITION}.txt")
    partition = Table.read(partition_file, ["1", "2"], has_header=False)
    split_of = dict(zip(partition.texts("1"), partition.numbers("2").astype(int).tolist(), strict=True))
    names = attributes.texts(ROW_NAME)
    if absent := [name for name in names if name not in split_of]:
        raise UserError(f"{partition_file} gives no split for {absent[0]}. Fetch it again.")
    with TemporaryDirectory() as scratch:
        flags = {name: attributes.numbers(name).astype(int) for name in _USED}
        pd.DataFrame({"image_id": names, **flags}).to_csv(f"{scratch}/{_ATTRIBUTES}.csv", index=False)
        pd.DataFrame({"partition": [split_of[name] for name in names]}).to_csv(f"{scratch}/{_PARTITION}.csv")
        yield Path(scratch)


def _find(folder: Path, subfolder: str, name: str) -> Path:
    """The authors sort the files into three folders, and torchvision keeps them in one."""
    return folder / subfolder / name if (folder / subfolder / name).exists() else folder / name
