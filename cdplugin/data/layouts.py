"""Data that is more than one file, or none: shards, a folder for each split, class folders, or a DataFrame."""

import glob
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.data.formats import FORMATS, Batch, ColumnType, NumberedRows, Reading, Source, suffix_of
from cdplugin.data.records import Records
from cdplugin.data.spellings import folded
from cdplugin.data.text_files import TextFile, existing_file

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SPLITS = ("train", "val", "test")
_NUMBERING = re.compile(r"(part|shard|chunk|batch|split)?\d*")
_SHARD = re.compile(r"(.*)[-_]\d+-of-(\d+)")
_NO_ROWS = re.compile(r"dataset_(dict|infos?)\.json|state\.json|cache-\w+\.arrow")  # Hugging Face's other files
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_FILE_COLUMN = ("file_name", "filename", "img_filename", "file", "path", "image")
_FRAME_TYPES: dict[str, ColumnType] = {
    "categorical": "category",
    "string": "text",
    "integer": "integer",
    "floating": "number",
    "boolean": "boolean",
}
_Key = TypeVar("_Key")
_Words = tuple[str, ...]

log = logging.getLogger(__name__)


def split_of(name: Path) -> str | None:
    """From the last such word in it, as in data/train-00000-of-00002.parquet and test/data.arrow."""
    words = re.findall(r"[a-z]+", str(name).lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _variant_of(name: Path) -> tuple[str, ...]:
    """The words of those folders and file names that name a split: (test, ood) for test_ood-00000-of-00002.parquet."""
    steps = (re.sub(r"[-_]\d+-of-\d+.*|\.[a-z]+(\.gz)?$", "", step.lower()) for step in name.parts)
    words = (word for step in steps if split_of(Path(step)) for word in re.findall(r"[a-z]+|\d+", step))
    return tuple(dict.fromkeys(words))


def by_split(names: Mapping[_Key, Path], home: object, every_file: bool) -> dict[_Key, str | None]:
    """The split of each table that is to be read, in the order train, val, test."""
    members = {
        split: {key: _variant_of(name) for key, name in names.items() if split_of(name) == split} for split in _SPLITS
    }
    chosen: dict[_Key, str | None] = {}
    for split, variants in members.items():
        plain = _plain_variants(set(variants.values()), members["train"].values())
        if split == "train":  # train2 is more of train, while test2 may be another test
            plain = {words for words in variants.values() if any(_are_pieces({words, one}) for one in plain)}
        may_merge = every_file or split == "train" or len(variants) == len(names) or _are_pieces(plain)
        if not may_merge:
            raise UserError(
                f"There are several {split} splits in {home}: {listing(sorted(map('_'.join, plain)))}. "
                "Give the data of each split by itself, as path, val_path and test_path."
            )
        chosen |= {key: split for key, variant in variants.items() if variant in plain}
    others = [key for key in names if key not in chosen]
    if every_file or not chosen:
        return chosen | dict.fromkeys(others)
    if others:
        log.warning(
            "%s in %s is none of train, val and test, and is left out. To use it, give it by itself, as to audit.",
            *(listing([names[key] for key in others], 3), home),
        )
    return chosen


def _plain_variants(variants: set[_Words], of_training: Collection[_Words]) -> set[_Words]:
    """test beside test_ood, or reviews_test beside reviews_train and reviews_test_ood. If none is plain, all."""
    in_all = set.intersection(*map(set, of_training)) if of_training else set()
    shared = {word for word in in_all if not _NUMBERING.fullmatch(word)}

    def is_plain(words: _Words, may_be_numbered: bool) -> bool:
        return all(w in SPLIT_WORDS or w in shared or (may_be_numbered and _NUMBERING.fullmatch(w)) for w in words)

    return {w for w in variants if is_plain(w, False)} or {w for w in variants if is_plain(w, True)} or variants


def _are_pieces(variants: set[_Words]) -> bool:
    """As test_part1 and test_part2 are."""
    return len({tuple(word for word in words if not _NUMBERING.fullmatch(word)) for words in variants}) <= 1


class Part(NamedTuple):
    """One of the tables that make up the data."""

    content: Path | Source
    folder: Path  # where the paths in its cells start from
    split: str | None = None  # if its name says so


def parts_of(data: Any, every_file: bool = False) -> list[Part]:
    """`data` is a table in memory, such tables by split, or the path of a file, of a folder, or with `*` of several.

    Beside train, val and test, any further split is left out, unless `every_file` asks for it.
    """
    if is_by_split(data):
        chosen = by_split({name: Path(str(name)) for name in data}, "the data", every_file)
        return [Part(_frame_source(data[name], f"the split {name}"), Path(), split) for name, split in chosen.items()]
    if not isinstance(data, str | os.PathLike):
        return [Part(_frame_source(data, "the DataFrame"), Path())]
    path = Path(data).expanduser()
    if path.is_dir():
        return _parts_in_folder(path, every_file)
    if _is_pattern(path):
        files = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(name)]
        if not files:
            raise UserError(f"No file matches {path}. A relative path starts from {Path.cwd()}.")
        return _table_parts(Path(os.path.commonpath([file.parent for file in files])), files, every_file)
    return [Part(existing_file(path), path.parent)]


def class_names_of(data: Any) -> dict[str, list[str]]:
    """By column, the names behind the codes of a Hugging Face Dataset or DatasetDict in memory. Other data has none."""
    table = next(iter(data.values())) if is_by_split(data) else data
    features = None if isinstance(table, pd.DataFrame) else getattr(table, "features", None)
    if not isinstance(features, Mapping):
        return {}
    return {name: list(map(str, one.names)) for name, one in features.items() if type(one).__name__ == "ClassLabel"}


def is_by_split(data: Any) -> bool:
    """Whether it is whole tables by name, as a DatasetDict is."""
    tables = list(data.values()) if isinstance(data, Mapping) else []
    return bool(tables) and all(isinstance(one, pd.DataFrame) or hasattr(one, "column_names") for one in tables)


def is_several_files(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_dir() or _is_pattern(path)


def _is_pattern(path: Path) -> bool:
    return "*" in str(path) and not path.exists()


def is_table(data: Any) -> bool:
    """Whether it has named columns, as a DataFrame has."""
    return isinstance(data, pd.DataFrame | Mapping) or hasattr(data, "to_pandas")


def as_frame(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        return data
    if hasattr(data, "to_pandas"):  # Arrow, Polars and Hugging Face
        return data.to_pandas()
    if is_by_split(data):
        raise UserError(f"The data holds the splits {listing(list(data))}. Pass one of them.")
    if not isinstance(data, Mapping | list):
        raise UserError(f"The data must be a DataFrame or a path, not a {type(data).__name__}.")
    try:
        return pd.DataFrame(data)
    except ValueError as error:
        raise UserError(f"The data is no table: {error}.") from None


def _frame_source(data: Any, title: str) -> Source:
    frame = as_frame(data)
    header, columns = list(map(str, frame.columns)), [cells for _, cells in frame.items()]
    inferred = ("floating" if cells.dtype == float else pd.api.types.infer_dtype(cells) for cells in columns)
    types = {name: _FRAME_TYPES[kind] for name, kind in zip(header, inferred, strict=True) if kind in _FRAME_TYPES}
    batch = Batch(range(len(frame)), dict(enumerate(columns)))
    return Source(title, header, lambda _: [batch], "position", class_names=class_names_of(data), types=types)


def _parts_in_folder(root: Path, every_file: bool) -> list[Part]:
    files = list(_visible_files(root))
    suffixes = {suffix for one in FORMATS.values() for suffix in one.suffixes}
    tables = [file for file in files if suffix_of(file) in suffixes and not _NO_ROWS.fullmatch(file.name)]
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.parent != root]
    metadata = [file for file in tables if file.name.lower().startswith("metadata.")]
    tables = [file for file in tables if file not in metadata]
    if tables and (len(tables) >= len(images or texts) or any(split_of(file.relative_to(root)) for file in tables)):
        _check_whole(tables)
        return _table_parts(root, tables, every_file)
    if not images and not texts:
        raise UserError(f"{root} holds no table, no images and no folders of .txt files.")
    if tables:
        log.warning(
            "%s is read as class folders, without %s. To read a table, give its own path, or name it metadata.csv.",
            *(root, listing([file.name for file in tables], 3)),
        )
    own = images or texts
    others = set(files).difference(own, tables, metadata)
    if strays := sorted(str(file.relative_to(root)) for file in others if file.parent != root):
        log.warning("%d file(s) in %s are of another kind, and left out: %s.", len(strays), root, listing(strays, 3))
    by_folder = _by_split_folder(root, own, every_file)
    return [
        Part(_class_folders(folder, members, metadata), folder, SPLIT_WORDS.get(folder.name.lower()))
        for folder, members in by_folder.items()
    ]


def _visible_files(root: Path) -> Iterator[Path]:
    def is_visible(name: str) -> bool:
        return not name.startswith((".", "__MACOSX", "~$")) and name.lower() not in ("thumbs.db", "desktop.ini")

    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(filter(is_visible, subfolders))
        names = sorted(filter(is_visible, names))
        # save_to_disk leaves the splits and shards of an earlier save beside those that it lists.
        if (splits := _listed(Path(folder, "dataset_dict.json"), "splits", subfolders)) is not None:
            subfolders[:], names = splits, []
        if (shards := _listed(Path(folder, "state.json"), "_data_files", names)) is not None:
            names = shards
        yield from (Path(folder, name) for name in names)


def _listed(index: Path, key: str, present: list[str]) -> list[str] | None:
    """None if there is no such file, or if it is some other program's."""
    if not index.is_file():
        return None
    try:
        entries = json.loads(index.read_bytes())[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
    except (KeyError, TypeError):
        return None
    except ValueError:
        raise UserError(f"{index} is damaged, so it is unknown which files hold the data. Save it again.") from None
    if lost := [name for name in names if name not in present]:
        raise UserError(f"{index} lists {listing(lost, 3)}, which is not in its folder. Save or copy the data again.")
    return names


def _by_split_folder(root: Path, files: list[Path], every_file: bool) -> dict[Path, list[Path]]:
    tops = {file: file.relative_to(root).parts[0] for file in files}
    if not any(top.lower() in SPLIT_WORDS and top.lower() != "train" for top in tops.values()):
        is_only_training = {top.lower() for top in tops.values()} == {"train"}
        return {root / tops[files[0]] if is_only_training else root: files}  # "train" may also be a class
    by_folder: dict[Path, list[Path]] = {}
    for file, top in tops.items():
        by_folder.setdefault(root / top, []).append(file)
    kept = [folder for folder in by_folder if folder.name.lower() in SPLIT_WORDS or (every_file and folder.is_dir())]
    if others := [folder.name for folder in by_folder if folder not in kept]:
        log.warning("%s in %s is none of train, val and test, and is left out.", listing(others, 3), root)
    return {folder: by_folder[folder] for folder in kept}


def _class_folders(root: Path, files: list[Path], metadata: Sequence[Path]) -> Source:
    """The columns are `image` or `text`, `folder_1` and so on from the top, and those of the `metadata` tables.

    With one level of folders and no such column there, `label` is that folder too.
    """
    names, described = [file.relative_to(root) for file in files], _described(root, files, metadata)
    depth, kind = max(len(name.parts) for name in names) - 1, "text" if suffix_of(files[0]) == ".txt" else "image"
    further = list(dict.fromkeys(key for cells in described.values() for key in cells if folded(key) != kind))
    levels = {f"folder_{level + 1}": level for level in range(depth)} | ({"label": 0} if depth == 1 else {})
    levels = {name: level for name, level in levels.items() if name not in map(folded, further)}

    def rows() -> NumberedRows:
        for number, (file, name) in enumerate(zip(files, names, strict=True), 1):
            folders, cells = dict(enumerate(name.parts[:-1])), described.get(os.path.abspath(file), {})
            content = "".join(TextFile(file).lines()) if kind == "text" else name.as_posix()
            yield number, [content, *map(folders.get, levels.values()), *map(cells.get, further)]

    return Source.of_rows(root, [kind, *levels, *further], rows, Reading(skips_header_repeats=False), "file")


def _described(root: Path, files: list[Path], metadata: Sequence[Path]) -> dict[str, dict[str, object]]:
    """By file, its cells in a table such as metadata.csv, whose paths start from its own folder."""
    described, known = {}, set(map(os.path.abspath, files))
    for table in metadata:
        if not table.is_relative_to(root) and not root.is_relative_to(table.parent):
            continue  # another split's
        records = Records(table, [_FILE_COLUMN], reading=Reading(as_written=True))
        for number, (name,), cells in records.with_cells():
            file = os.path.abspath(table.parent / name.replace("\\", "/"))
            if name and not os.path.isfile(file) and not records.source.repeats_header(cells):
                raise UserError(f"{records.where(number)}: {name} does not exist. Paths start from {table.parent}.")
            if file in described:
                raise UserError(f"{records.where(number)}: {name} is listed for the second time. Remove one.")
            if file in known:
                described[file] = {
                    key: cell for key, cell in zip(records.source.header, cells, strict=True) if key.strip()
                }
    return described


def _table_parts(root: Path, files: list[Path], every_file: bool) -> list[Part]:
    chosen = by_split({file: file.relative_to(root) for file in files}, root, every_file)
    _check_one_dataset(root, list(chosen))
    return [Part(file, file.parent, split) for file, split in chosen.items()]


def _check_one_dataset(root: Path, files: list[Path]) -> None:
    choose = "Give the path of one, or a pattern such as data/*.parquet."
    if len(formats := sorted(set(map(suffix_of, files)))) > 1:
        raise UserError(f"{root} holds {listing(formats)} files, which may well repeat one another. {choose}")
    folders = {file.parent for file in files if split_of(file.relative_to(root))}
    homes = {folder.parent if split_of(folder.relative_to(root)) else folder for folder in folders}
    if len(homes) > 1:
        raise UserError(f"{root} holds several datasets: {listing(sorted(home.name for home in homes))}. {choose}")


def _check_whole(files: list[Path]) -> None:
    """A download that broke off lacks shards, and one that was repeated may hold those of two versions."""
    shards = [(file.parent / found[1], int(found[2])) for file in files if (found := _SHARD.match(file.name))]
    for stem, total in dict.fromkeys(shards):
        if len({n for other, n in shards if other == stem}) > 1:
            problem = "are of more than one version. Remove the old ones"
        elif (n_found := shards.count((stem, total))) < total:
            problem = f"are only {n_found} of {total}. Fetch the others"
        else:
            continue
        raise UserError(f"The shards of {stem} {problem}, or choose some with a pattern such as {stem}*{total}*.")
