"""Data as people have it: other programs' files, folders, shards and nested records."""

import csv
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cdplugin import UserError, audit, get_dataset
from cdplugin.data import text_files as text
from cdplugin.data.layouts import class_names_of
from cdplugin.data.tables import Table
from tests.support import review_rows, shell, write_celeba, write_csv

COLUMNS = {"text": "body", "label": "rating", "attribute": "topic"}


def table(path, **options):
    return get_dataset("table", path=path, **{**COLUMNS, **options})


def splits_of(dataset):
    return np.array(list(dataset.split_dict))[dataset.split_array].tolist()


def audited(command, capsys):
    capsys.readouterr()
    assert shell(f"cdplugin audit {command} --json") == 0
    return json.loads(capsys.readouterr().out)


# In each, the third of four predictions is wrong.
ORDINARY = {
    "truth values": ("y,z,p\n0,a,FALSE\n1,a,True\n1,b,false\n0,b,0\n", "--label y --attribute z --pred p"),
    "spellings of a number": (
        "y,z,p\n0.5,a,.50\n1e+05,a,100000\n0.5,b,1e+5\n100000,b,+100000.0\n",
        "--label y --attribute z --pred p",
    ),
    "one label": ("y,z,p\nspam,a,spam\nspam,a,Spam\nspam,b,ham\nspam,b,spam\n", "--label y --attribute z --pred p"),
    "a column twice": ("y,z,p,Z\n0,7,0,7\n1,7,1,7.0\n1,8,0,8\n0,8,0,8\n", "--label y --attribute z --pred p"),
    "no header": (
        "9; a; no; no\n8; a; yes; yes\n7; b; yes; no\n6; b; no; no\n",
        "--header false --label 3 --attribute 2 --pred 4",
    ),
    "no header, spaces": ("a 0 0\na 1 1\nb 1 0\nb 0 0\n", "--header false --label 2 --attribute 1 --pred 3"),
    "CelebA": (
        "4\r\nY Z P \r\na.jpg -1 -1 -1\r\nb.jpg  1 -1  1\r\nc.jpg  1  1 -1\r\nd.jpg -1  1 -1\r\n",
        "--label Y --attribute Z --pred P",
    ),
    "R write.table": (
        '"y" "z" "p"\n"1" TRUE "a b" TRUE\n"2" FALSE "a b" FALSE\n"5" TRUE "c \\"d\\"" FALSE\n"7" FALSE "c \\"d\\"" FALSE\n',
        "--label y --attribute z --pred p",
    ),
    "R write.table with tabs": (
        '"y"\t"z"\t"p"\n"i"\t1\t"a"\t1\n"j"\t0\t"a"\t0\n"k"\t1\t"b"\t0\n"l"\t0\t"b"\t0\n',
        "--label y --attribute z --pred p",
    ),
    "R without quotes": ("y,z,p\n1,1,a,1\n2,0,a,0\n3,1,b,0\n4,0,b,0\n", "--label y --attribute z --pred p"),
    "R write.csv2": (
        '"";"y";"z";"p"\n"1";1;"a";0,9\n"2";0;"a";1e-04\n"3";1;"b";0,2\n"4";0;"b";0,3\n',
        "--label y --attribute z --score p",
    ),
    "separators at the ends": ("y,z,p\n1,a,1,\n0,a,0,\n2,b,0,\n3,b,3,\n", "--label y --attribute z --pred p"),
    "nested": (
        "".join(json.dumps({"Gold": [y], "m": {"z": z, "P": p}}) + "\n" for y, z, p in ["0a0", "1a1", "1b0", "0b0"]),
        "--label gold.0 --attribute m.z --pred m.p",
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files(name, capsys):
    content, flags = ORDINARY[name]
    Path("file").write_bytes(content.encode())
    found = audited(f"file {flags}", capsys)
    assert (found["n"], found["acc_avg"]) == (4, 0.75)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("true_false.csv", "y shop flagged"),
        ("one_label.csv", "gold team pred"),
        ("same_column_twice.csv", "y visits pred"),
        ("no_header.csv", "3 2 4 --header false"),
        ("spaces.txt", "Striped Outdoors Guess"),
    ],
)
def test_the_collected_cases_of_an_audit(name, columns, cases, capsys):
    found = audited("{} --label {} --attribute {} --pred {}".format(cases / name, *columns.split(maxsplit=2)), capsys)
    assert found["acc_avg"] == 0.75
    if name == "one_label.csv":
        assert [found["acc_by_group"][f"y:rude_team:{team}"] for team in ("red", "blue")] == [1, 0.5]


def test_the_collected_cases_of_training(cases):
    choice = "annotations.0.result.0.value.choices.0"
    for dataset in (
        table(cases / "nested.jsonl", text="text", label="answer", attribute="meta.topic"),
        table(cases / "nested_lists.json", text="data.text", label=choice, attribute="data.topic"),
    ):
        assert (len(dataset), dataset.n_classes, dataset.rows.z.values) == (80, 2, ("kitchen", "tools"))
    images = table(cases / "embedded_images.parquet", text=None, image="file", label="label", split="split")
    assert len(images) == 49 and all(images.get_input(row).mode == "RGB" for row in range(49))
    shares = audit(cases / "vote_shares.csv", label="label", attribute="mentions_*", pred="pred", threshold=0.5)
    votes = table(cases / "vote_shares.csv", text="text", label="votes", attribute="mentions_a", threshold=0.5)
    assert len(shares["acc_by_group"]) == 8 and votes.n_classes == 2


@pytest.mark.parametrize(
    ("content", "flags", "phrase"),
    [
        (b"9,a,no,no\n8,a,yes,yes\n", "--label 3 --attribute 2 --pred 4", "--header false"),
        (b"1,1,1\n2,2,1\n3,1,2\n1,1,2\n2,1,1\n", "--label 1 --attribute 2 --pred 3", "--header false"),
        (b"y,z,p,z\n0,a,0,a\n1,a,1,b\n", "--label y --attribute z --pred p", "differ in line 3"),
        (b"y,z,p\nso, a,b,0\nno, b,a,1\n", "--label y --attribute z --pred p", "line 2: 4 cells"),
        (b"y,z,p\nspam,a,ham\nspam,b,ham\n", "--label y --attribute z --pred p", "ham"),
        (b"y,z,p\nspam,a,0.2\nspam,b,0.9\n", "--label y --attribute z --score p", "--positive"),
        (b'[{"y": 1, "m": {"topic": "a"}}]', "--label y --attribute m.topik --pred y", "Did you mean 'm.topic'"),
        (
            b'[{"y": 1, "m": {"z": 1}}, {"y": 0, "m": {}}]',
            "--label y --attribute m.z --pred y",
            "record 2: 'm.z' is empty",
        ),
        (b'[{"y": 1}]', "--header false --label 1 --attribute 2 --pred 3", "Drop the option header"),
        (pickle.dumps(pd.DataFrame({"y": [1]})), "--label y --attribute z --pred p", "is a pickle"),
        (b"% birds\n\n@RELATION b\n@attribute y {a,b}\n@data\na\n", "--label y --attribute z --pred p", "ARFF"),
        (b"\xff\xff\xff\xff\x10\0\0\0cut", "--label y --attribute z --pred p", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and "--l" not in value else "",
)
def test_what_is_ambiguous_is_named(content, flags, phrase, refused):
    Path("file").write_bytes(content)
    refused(f"cdplugin audit file {flags}", phrase)


@given(st.lists(st.text(st.sampled_from('ab ,"\n\t\\é'), min_size=1).map(lambda s: f"x{s}y"), min_size=1, max_size=8))
def test_any_text_survives_r(texts):
    lines = ['"{}" "{}" 1\n'.format(i, body.replace('"', '\\"')) for i, body in enumerate(texts, 1)]
    Path("t.txt").write_text('"body" "n"\n' + "".join(lines), encoding="utf-8")
    assert Table.read("t.txt", ["body", "n"]).texts("body") == texts


@given(
    st.lists(st.text(st.sampled_from('ab ,;"\n\t|'), min_size=1).map(lambda s: f"x{s}y"), min_size=1, max_size=8),
    st.sampled_from(",;|"),
)
def test_any_text_survives_without_a_header(texts, separator):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows([0, body] for body in texts)
    assert Table.read("t.csv", ["1", "2"], has_header=False).texts("2") == texts


@pytest.mark.parametrize("method", ["to_csv", "to_json", "to_parquet", "to_excel", "to_feather", None])
def test_what_pandas_writes_by_default_and_the_frame_itself(method):
    frame = pd.DataFrame(review_rows(60), index=np.arange(60)[::-1] * 2).astype({"topic": "category"})
    if method:
        getattr(frame, method)("file.xlsx" if method == "to_excel" else "file")
    dataset = table(next(Path().iterdir()) if method else frame)
    assert dataset.inputs == frame.body.tolist() and dataset.rows.z.names().tolist() == frame.topic.tolist()
    assert dataset.rows.id.tolist() == list(range(60))


def test_separate_files_for_validation_and_test(caplog):
    rows = review_rows()
    write_csv(rows[:200])
    pd.DataFrame(rows[200:240]).to_parquet("b.parquet")
    write_csv([dict(reversed(row.items())) for row in rows[240:]], "c.csv")
    dataset = table("reviews.csv", val_path="b.parquet", test_path="c.csv")
    assert dataset.inputs == [row["body"] for row in rows] and not caplog.messages
    assert splits_of(dataset) == ["train"] * 200 + ["val"] * 40 + ["test"] * 60

    assert splits_of(table("reviews.csv", test_path="c.csv")).count("val") == 25 and "an eighth" in caplog.text
    assert splits_of(table("reviews.csv", val_path="c.csv")).count("test") == 40 and "a fifth" in caplog.text
    write_csv([*rows[240:], {**rows[0], "topic": ""}], "c.csv")
    with pytest.raises(UserError, match=r"c\.csv, line 62: 'topic' is empty"):
        table("reviews.csv", test_path="c.csv")
    with pytest.raises(UserError, match="both say where rows belong"):
        table("reviews.csv", test_path="c.csv", split="topic")


def png(shade):
    buffer = io.BytesIO()
    Image.new("RGB", (6, 4), (shade, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def save_as_hugging_face(kind, root="set"):
    """The layouts of datasets 5.2: "disk" is save_to_disk's, and "hub" is a repository's."""
    features = {"body": {"_type": "Value"}, "rating": {"names": ["worse", "better"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    shards = [("train", 0, 2), ("train", 1, 2), ("validation", 0, 1), ("test", 0, 1)]
    for number, (split, shard, n_shards) in enumerate(shards):
        rows = range(20 * number, 20 * number + 20)
        columns = {"body": [f"text {i}" for i in rows], "rating": [i % 2 for i in rows]}
        columns |= {"topic": ["ab"[i // 2 % 2] for i in rows], "guess": [int(i % 4 > 0) for i in rows]}
        data = pa.table({**columns, "photo": [{"bytes": png(i), "path": None} for i in rows]}, metadata=metadata)
        name = f"{shard:05}-of-{n_shards:05}"
        folder = Path(root, split if kind == "disk" else "data")
        folder.mkdir(parents=True, exist_ok=True)
        if kind == "hub":
            pq.write_table(data, folder / f"{split}-{name}.parquet")
            Path(root, "README.md").write_text("A card.")
            continue
        for file in (f"data-{name}.arrow", "cache-0a1b.arrow"):
            with pa.ipc.new_stream(str(folder / file), data.schema) as writer:
                writer.write_table(data)
        for file in ("state.json", "dataset_info.json", "../dataset_dict.json"):
            (folder / file).write_text("{}")
    return root


@pytest.mark.parametrize("kind", ["disk", "hub"])
def test_a_hugging_face_folder(kind, caplog):
    dataset = table(save_as_hugging_face(kind))
    assert dataset.inputs == [f"text {i}" for i in range(80)] and not caplog.messages
    assert dataset.rows.classes == ("worse", "better") and dataset.rows.y.tolist() == [0, 1] * 40
    assert splits_of(dataset) == ["train"] * 40 + ["val"] * 20 + ["test"] * 20
    images = table("set", text=None, image="photo")
    assert [images.get_input(i).getpixel((0, 0))[0] for i in range(80)] == list(range(80))
    found = audit("set/test" if kind == "disk" else "set/data/test-*", label="rating", attribute="topic", pred="guess")
    assert found["n"] == 20 and found["acc_by_group"]["y:worse_topic:b"] == 0 and found["acc_avg"] == 0.75


def test_an_audit_of_one_parquet_file_keeps_its_class_names():
    file = Path(save_as_hugging_face("hub"), "data/test-00000-of-00001.parquet")
    assert list(audit(file, label="rating", attribute="topic", pred="guess")["corr_within_y"]) == ["worse", "better"]
    named = audit(file, label="rating", attribute="topic", score="guess", positive="better")
    assert list(named["corr_within_y"]) == ["worse", "better"] and named["acc_avg"] == 0.75


def test_a_folder_that_may_be_misread_says_so(caplog, monkeypatch):
    save_as_hugging_face("hub", "set/one")
    Path("set/one/data/train-00001-of-00002.parquet").rename("set/one/data/unlabelled.parquet")
    with pytest.raises(UserError, match="are only 1 of 2"):
        table("set")
    assert len(table("set/one/data/*")) == 60 and "unlabelled.parquet in set/one/data is none of" in caplog.text
    Path("set/one/data/train-00000-of-00002.parquet").rename("set/one/data/train.parquet")
    shutil.copytree("set/one", "set/two")
    with pytest.raises(UserError, match="several datasets"):
        table("set")
    write_csv(review_rows(), "set/one/data/train.csv")
    with pytest.raises(UserError, match="may well repeat one another"):
        table("set/one")
    with pytest.raises(UserError, match="No file matches"):
        table("set/*.tsv")


def test_a_folder_that_was_saved_twice_gives_what_it_lists():
    save_as_hugging_face("disk")
    shutil.copy("set/train/data-00001-of-00002.arrow", "set/train/data-00000-of-00001.arrow")
    with pytest.raises(UserError, match="more than one version"):
        table("set")
    Path("set/train/state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    Path("set/dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    assert table("set").inputs == [f"text {i}" for i in [*range(20, 40), *range(60, 80)]]
    Path("set/train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match=r"state\.json lists data-00000-of-00001\.arrow"):
        table("set")


@pytest.mark.parametrize(
    ("used", "left_out"),
    [
        ("train.csv test.csv", "test_ood.csv ood_test.csv test2.csv"),
        ("train/a.csv train/b.csv test/a.csv", "test_ood/a.csv test_hard/test.csv"),
        ("cars_train.csv cars_val.csv cars_test.csv", "cars_id_val.csv cars_test_ood.csv"),
        ("train-00000-of-00001-9f2c.csv test-00000-of-00001-77ab.csv", "test.ood-00000-of-00001-0a.csv"),
        ("train.csv train2.csv test_part1.csv test_part2.csv", "train_noisy.csv test_ood.csv"),
        ("train_cars.csv train_toys.csv test_labelled.csv", ""),
    ],
)
def test_splits_of_different_names_stay_apart(used, left_out, caplog):
    for name in f"{used} {left_out}".split():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        write_csv([{"file": name}], f"set/{name}")
    assert Table.read("set", ["file"]).texts("file") == used.split()
    assert all(name in caplog.text for name in left_out.split()) and bool(caplog.text) == bool(left_out)


def test_two_validation_splits_of_which_neither_is_plain_are_refused():
    Path("set").mkdir()
    for name in ("train", "validation_matched", "validation_mismatched"):
        write_csv(review_rows(), f"set/{name}.csv")
    with pytest.raises(UserError, match=r"validation_matched, validation_mismatched.*val_path"):
        table("set")


class ClassLabel:
    names = ("worse", "better")


class Dataset:
    """What the reader uses of the class of that name in datasets 5.2."""

    column_names = ("body", "rating", "topic")

    def __init__(self, rows):
        self.rows, self.features = rows, {"body": object(), "rating": ClassLabel(), "topic": object()}

    def to_pandas(self):
        return pd.DataFrame([(f"text {i}", i % 2, "ab"[i // 2 % 2]) for i in self.rows], columns=self.column_names)


def test_hugging_face_data_in_memory_keeps_its_class_names_and_splits(caplog):
    assert table(Dataset(range(80))).rows.classes == ("worse", "better")
    splits = {"test_ood": Dataset(range(80, 99)), "test": Dataset(range(60, 80)), "train": Dataset(range(60))}
    dataset = table(splits)
    assert dataset.rows.label.names().tolist() == ["worse", "better"] * 40 and "test_ood" in caplog.text
    assert [split == "test" for split in splits_of(dataset)] == [False] * 60 + [True] * 20
    assert class_names_of(splits) == {"rating": ["worse", "better"]}
    assert class_names_of(pd.DataFrame({"features": [1]})) == {}


def test_a_workbooks_control_characters_are_spelt_out():
    pd.DataFrame({"body": ["one_x000D_\ntwo", "size_x1024_"], "y": ["a_x000D_", "a"]}).to_excel("a.xlsx")
    found = Table.read("a.xlsx", ["body", "y"])
    assert (found.texts("body"), found.texts("y")) == (["one\ntwo", "size_x1024_"], ["a", "a"])


def test_the_texts_and_categories_that_polars_saves():
    views = pa.array(["a", None, "b"], pa.string_view())
    data = pa.table({"body": views, "y": pa.DictionaryArray.from_arrays([2, None, 0], views)})
    with pa.ipc.new_file("a.arrow", data.schema) as writer:
        writer.write_table(data)
    found = Table.read("a.arrow", ["body", "y"])
    assert (found.texts("body"), found.texts("y")) == (["a", "b"], ["b", "a"])


def test_the_size_limit_holds_for_arrow(monkeypatch):
    monkeypatch.setattr(text, "FREE_UNPACKED_BYTES", 2**20)
    pd.DataFrame({"body": ["a" * 10_000] * 1000, "y": 1}).to_feather("a.feather", compression="zstd")
    assert len(Table.read("a.feather", ["y"])) == 1000
    with pytest.raises(UserError, match="past the limit"):
        Table.read("a.feather", ["body"])


def write_files(pattern, n=48):
    """Returns each file's path, with its split, class and place."""
    files = {}
    for i in range(n):
        cells = {"split": ["train", "val", "test"][i // 4 % 3], "y": ["cat", "dog"][i % 2], "z": "ab"[i // 2 % 2]}
        file = Path("set", pattern.format(i=i, **cells))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(f"Téxt {i}".encode() if file.suffix == ".txt" else png(i))
        files[file] = cells
    Path("set/.DS_Store").write_bytes(b"\0")
    return files


def test_class_folders_within_split_folders(caplog):
    files = write_files("{split}/{z}/{y}/{i}.PNG")
    Path("set/train/a/cat/9.heic").write_bytes(b"")
    dataset = table("set", text=None, image="image", label="folder_2", attribute="folder_1")
    found = zip(dataset.inputs, splits_of(dataset), dataset.rows.label.names(), dataset.rows.z.names(), strict=True)
    assert {Path(file): {"split": s, "y": y, "z": z} for file, s, y, z in found} == files
    assert "9.heic" in caplog.text
    with pytest.raises(UserError, match="Choices: image, folder_1, folder_2"):  # either level may be the label
        table("set", text=None, image="image", label="label", attribute="folder_1")


@pytest.mark.parametrize("kind", ["image", "text"])
def test_class_folders_with_a_table_of_attributes(kind):
    files = write_files("{y}/{i}.png" if kind == "image" else "{y}/{i}.txt")
    rows = [{"file_name": str(file.relative_to("set")).replace("/", "\\"), "z": c["z"]} for file, c in files.items()]
    write_csv(rows, "set/metadata.csv")
    options = {"text": None, kind: kind, "label": "label", "attribute": "z"}
    dataset = table("set", **options)
    for row in range(48):
        x = dataset.get_input(row)
        i = x.getpixel((0, 0))[0] if kind == "image" else int(x.removeprefix("Téxt "))
        assert (dataset.rows.y[row], dataset.rows.z.codes[row]) == (i % 2, i // 2 % 2)
    write_csv(rows[1:], "set/metadata.csv")
    with pytest.raises(UserError, match="'z' is empty"):
        table("set", **options)
    write_csv([*rows, {"file_name": "cat/gone.png", "z": "a"}], "set/metadata.csv")
    with pytest.raises(UserError, match=r"line 50: cat/gone\.png does not exist"):
        table("set", **options)


@pytest.mark.parametrize("folders", [("", "", ""), ("Anno", "Eval", "Img")])
def test_celebas_text_files_are_the_same_data_as_the_copy_of_wilds(folders):
    write_celeba("theirs")
    copy = get_dataset("celebA", root_dir="theirs")
    attributes, partition, images = (Path("data/celeba", name) for name in folders)
    for folder in (attributes, partition, images / "img_align_celeba"):
        folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{i}.jpg -1 {2 * (i % 2) - 1:2} {2 * (i // 2 % 2) - 1:2}\r\n" for i in range(24)]
    (attributes / "list_attr_celeba.txt").write_text("24\r\nBald Blond_Hair Male \r\n" + "".join(lines))
    (partition / "list_eval_partition.txt").write_text("".join(f"{i}.jpg {i // 8}\n" for i in reversed(range(24))))
    Image.new("RGB", (178, 218), "blue").save(images / "img_align_celeba/5.jpg")
    original = get_dataset("celebA")
    assert original.metadata_array.tolist() == copy.metadata_array.tolist()
    assert original.split_array.tolist() == copy.split_array.tolist()
    assert original.get_input(5).size == original.stored_images.load(5)[1].size == (178, 218)
