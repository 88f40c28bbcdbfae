"""Every form that people save a table in, through each of the reader's users."""

import csv
import gzip
import io
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdplugin import UserError, audit, fit, get_dataset, scan
from cdplugin.data import text_files as text
from cdplugin.data.formats import FORMATS, Format, Source
from cdplugin.data.tables import Table
from cdplugin.data.writing import protect, unprotect
from tests.support import read_csv, review_rows, shell, write_csv

TEXTS = ["None", "NA", "café “quoted”", 'says "hi", twice; ok', "two\nlines", "=1+1", "plain words here"]
ROWS = [
    {
        "body": TEXTS[i] if i < len(TEXTS) else f"text {i}",
        "stars": str(i % 2),
        "topic": ["Books", "NA"][i // 2 % 2],
        "score": f"0.{i + 10}",
        "split": ["train", "val", "test"][i // 4 % 3],
    }
    for i in range(48)
]
CATEGORIES = ("stars", "topic", "split", "assumed", "target")


def delimited(rows, delimiter=",", ending="\n", header=lambda name: name, cell=lambda value: value):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(header, rows[0]))
    writer.writerows(
        [cell(v) if k in CATEGORIES and i % 3 == 2 else v for k, v in row.items()] for i, row in enumerate(rows)
    )
    return buffer.getvalue().replace("\n", ending)


def binary(rows, method, **options):
    buffer = io.BytesIO()
    getattr(pd.DataFrame(rows), method)(buffer, index=False, **options)
    return buffer.getvalue()


def workbook(rows):
    import openpyxl

    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["About this file"])
    sheet = book.create_sheet("data")
    for line in [["My export"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
        sheet.append([int(value) if value.isdigit() else value for value in line])
    for cell in (cell for line in sheet.iter_rows() for cell in line if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(buffer)
    return buffer.getvalue()


FORMS = {
    "semicolons.csv": lambda r: delimited(r, ";").encode(),
    "decimal-commas.csv": lambda r: delimited(r, ";").replace(";0.", ";0,").encode(),
    "tabs.tsv": lambda r: delimited(r, "\t").encode(),
    "mark.csv": lambda r: delimited(r).encode("utf-8-sig"),
    "utf16.txt": lambda r: delimited(r, "\t", "\r\n").encode("utf-16"),
    "utf16-no-mark.csv": lambda r: delimited(r).encode("utf-16-le"),
    "windows.csv": lambda r: delimited(r).encode("cp1252"),
    "crlf.csv": lambda r: delimited(r, ending="\r\n").encode(),
    "blank-rows.csv": lambda r: ("\n" + delimited(r).replace("\n", "\n\n,,,,\n", 1) + "\n,,\n").encode(),
    "title.csv": lambda r: ("Export of Monday, final\n\n" + delimited(r)).encode(),
    "sep-line.csv": lambda r: ("sep=;\n" + delimited(r, ";")).encode(),
    "headers.csv": lambda r: delimited(r, header=lambda name: f" {name.upper()} ").encode(),
    "case-and-spaces.csv": lambda r: delimited(
        r, cell=lambda value: f" {value.swapcase() if value != 'NA' else value} "
    ).encode(),
    "floats.csv": lambda r: delimited(r, cell=lambda value: f"{value}.0" if value.isdigit() else value).encode(),
    "packed.csv.gz": lambda r: gzip.compress(delimited(r).encode()),
    "array.json": lambda r: json.dumps(r, indent=1).encode(),
    "wrapped.json": lambda r: json.dumps({"data": r}).encode(),
    "pandas.json": lambda r: pd.DataFrame(r).to_json().encode(),
    "lines.jsonl.gz": lambda r: gzip.compress("\n".join(map(json.dumps, r)).encode()),
    "columns.parquet": lambda r: binary(r, "to_parquet"),
    "book.xlsx": workbook,
}


def as_dataset(path, **options):
    return get_dataset("table", path=str(path), **{"text": "body", "label": "stars", "attribute": "topic", **options})


@pytest.mark.parametrize("name", FORMS)
def test_a_table_dataset(name):
    Path(name).write_bytes(FORMS[name](ROWS))
    dataset = as_dataset(name, split="split")
    assert dataset.inputs == [row["body"] for row in ROWS]
    assert dataset.rows.label.names().tolist() == [row["stars"] for row in ROWS]
    assert dataset.rows.z.names().tolist() == [row["topic"] for row in ROWS]
    assert dataset.split_array.tolist() == [i // 4 % 3 for i in range(48)]


@pytest.mark.parametrize("name", FORMS)
def test_an_audit(name):
    Path(name).write_bytes(FORMS[name](ROWS))
    columns = {"label": "stars", "attribute": "topic", "score": "score"}
    found = audit(name, **columns)
    assert found == audit(pd.DataFrame(ROWS), **columns)
    assert found["acc_avg"] == sum((float(row["score"]) > 0.5) == (row["stars"] == "1") for row in ROWS) / 48


# A spreadsheet saves it in one of these.
@pytest.mark.parametrize(
    "name", ["semicolons.csv", "utf16.txt", "windows.csv", "case-and-spaces.csv", "title.csv", "book.xlsx"]
)
def test_a_worksheet(name):
    data = f"-d table --dataset_kwargs path={write_csv(ROWS)} text=body label=stars attribute=topic split=split"
    assert shell(f"cdplugin worksheet export sheet.csv {data} --context_model recorded --splits train val") == 0
    Path(name).write_bytes(FORMS[name]([{**row, "rewrite": "née\nNone"} for row in read_csv("sheet.csv")]))
    assert shell(f"cdplugin worksheet import {name} --out rewrites.csv") == 0
    assert sum(row["rewrite"] == "née\nNone" for row in read_csv("rewrites.csv")) == 32
    editor = as_dataset("reviews.csv", editor="rewrites:rewrites.csv").editor
    for i, x in enumerate(TEXTS):
        assert editor.outcomes(x, assumed=i // 2 % 2, target=1 - i // 2 % 2) == ["née\nNone"]


def test_a_new_format_is_one_entry_and_works_in_every_command(monkeypatch):
    def open_tildes(path, reading, lacking):
        header, *rows = (line.split("~") for line in path.read_text().splitlines())
        return Source.of_rows(path, header, lambda: enumerate(rows, 2), reading)

    monkeypatch.setitem(FORMATS, "tildes", Format((".tildes",), open_tildes))
    frame = pd.DataFrame(review_rows())
    Path("set").mkdir()
    frame.to_csv("set/a.tildes", sep="~", index=False)
    columns = {"text": "body", "label": "rating"}
    run = fit("set/a.tildes", **columns, attribute="topic", model="bag_of_words", log_dir="logs")
    assert scan("set", **columns)["candidates"][0]["name"] == scan(frame, **columns)["candidates"][0]["name"]
    assert audit("set", label="rating", attribute="topic", pred="rating")["n"] == len(frame)
    assert shell("cdplugin predict logs set/a.tildes --out out.csv") == 0
    assert [row["pred"] for row in read_csv("out.csv")] == run.predict(frame)


@given(
    st.lists(st.text(st.sampled_from('ab ,;"\n\t|é='), min_size=1).map(lambda s: f"x{s}y"), min_size=1),
    st.sampled_from(",;|"),
)
def test_any_text_survives_quoting(texts, delimiter):
    Path("t.csv").write_text(delimited([{"body": t, "n": "1"} for t in texts], delimiter), encoding="utf-8")
    assert Table.read("t.csv", ["body", "n"]).texts("body") == texts


@given(st.text(st.sampled_from("'=+-@a ")))
def test_formula_protection_is_reversible(value):
    assert unprotect(protect(value)) == value and not protect(value).startswith(("=", "+", "-", "@"))


def test_an_unquoted_tsv_may_hold_stray_quotes():
    Path("t.tsv").write_text('body\tn\n"Great\t1\nbad"\t2\n')
    assert Table.read("t.tsv", ["body"]).texts("body") == ['"Great', 'bad"']


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "is empty"),
        (b"body,stars\n", "no rows"),
        (b"body,star\na,1\n", "Did you mean 'star'"),
        (b"body,stars,Stars\na,1,2\n", "Several columns"),
        (b"body,stars\nnice, really,1\n", "line 2: 3 cells"),
        (b'body,stars\nok,1\n"never closed,1\nb,0\n', "line 3: broken quoting"),
        (b"<!DOCTYPE html><p>Not found", "web page"),
        (b"\x89PNG\x00\x00\x01" + bytes(range(255)), "not a text table"),
        (gzip.compress(b"body,stars\n" + b"a,1\n" * 99)[:-9], "truncated"),
        (b'{"body": "a", "stars": 1}\n{"body": "b", "sta\n', "line 2: malformed JSON"),
        (b'{"body": "a", "stars": 1}\n{"body": ' + b"[" * 5000 + b"\n", "nested past the limit"),
        (b"body,stars\n" + b"a" * (2**24 + 1), "line 2: over the limit"),
        (b"PAR1 cut off", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(content, phrase):
    Path("file").write_bytes(content)
    with pytest.raises(UserError, match=phrase):
        Table.read("file", ["body", "stars"])


def test_a_gzip_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(text, "FREE_UNPACKED_BYTES", 2**20)
    Path("t.csv.gz").write_bytes(gzip.compress(b"body\n" + b"a\n" * 2**22))
    with pytest.raises(UserError, match="200 times its size"):
        Table.read("t.csv.gz", ["body"])


@pytest.mark.parametrize(
    ("column", "value"), [("body", " "), ("stars", ""), ("stars", "NaN"), ("stars", "NA"), ("topic", "")]
)
def test_an_empty_cell_is_an_error_with_its_line_unless_dropped(column, value, caplog):
    write_csv([{**row, column: value} if i == 10 else row for i, row in enumerate(ROWS)])
    with pytest.raises(UserError, match=f"line 13: '{column}' is empty.*missing=drop"):  # one text has two lines
        as_dataset("reviews.csv")
    assert as_dataset("reviews.csv", missing="drop").rows.id.tolist() == [i for i in range(48) if i != 10]
    assert "Dropped 1 of 48 rows" in caplog.text


def test_numbers_sort_as_numbers_and_classes_are_limited():
    assert Table.read({"y": [10, 9.0, "9", 2]}, ["y"]).labels("y").values == ("2", "9", "10")
    with pytest.raises(UserError, match="10,001 distinct"):
        Table.read({"y": range(10_001)}, ["y"]).labels("y")


@pytest.mark.parametrize(
    ("common", "rare", "is_typo"),
    [("positive", "postive", True), ("good", "godo", True), ("good", "mixed", False), ("room 10", "room 11", False)],
)
def test_a_rare_spelling_near_a_common_one_is_kept_and_named(common, rare, is_typo, caplog):
    Path("t.csv").write_text("\n".join(["text,label", *[f"a,{common}"] * 30, f"a,{rare}", *["a,other"] * 30]))
    table = Table.read("t.csv", ["label"])
    for column in (table.labels("label"), table.attribute("label")):
        assert set(column.values) == {common, rare, "other"}
    assert caplog.text.count(f"t.csv, line 32: 'label' is '{rare}' in 1 row(s), and '{common}' in 30") == 2 * is_typo
