"""Bytes to text: what is read unasked, what is refused, and the `encoding` option."""

import json
import random
from pathlib import Path

import pytest

from cdplugin import UserError, audit, get_dataset
from cdplugin.data import text_files as text
from cdplugin.data.tables import Table
from tests.support import read_csv, shell, write_csv

WESTERN = {
    "French": ["Très déçu, à éviter", "Ça marche, c’est génial", "été à Noël"],
    "German": ["Größe passt, schön", "Übel, für die Tonne", "süß"],
    "Portuguese": ["não é ótimo, coração", "ação"],
    "English": ["café “quoted” – ok…", "price £5 or €6"],
}
RUSSIAN = ["Отличный чайник, быстро кипятит воду", "Сломался через неделю", "Good iPhone, но батарея слабая"]
COLUMNS = {"text": "body", "label": "y", "attribute": "z"}


def write(texts, encoding, n=60):
    bodies = [texts[i % len(texts)] + "!" * (i // 8) + "?" * (i % 8) for i in range(n)]
    lines = [f'"{body}",{i % 2},{i // 2 % 2}\n' for i, body in enumerate(bodies)]
    Path("t.csv").write_bytes("".join(["body,y,z\n", *lines]).encode(encoding))
    return bodies


@pytest.mark.parametrize("n", [1, 5, 8])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("language", WESTERN)
def test_western_text_reads_unasked_even_in_a_small_file(language, encoding, n):
    bodies = write(WESTERN[language], encoding, n)
    assert Table.read("t.csv", ["body"]).texts("body") == bodies


def test_russian_in_windows_1251_is_refused_until_its_encoding_is_named(refused, capsys):
    bodies = write(RUSSIAN, "cp1251")
    with pytest.raises(UserError, match="encoding=cp1251"):
        get_dataset("table", path="t.csv", **COLUMNS)
    assert get_dataset("table", path="t.csv", encoding="cp1251", **COLUMNS).inputs == bodies
    assert audit("t.csv", label="y", attribute="z", pred="z", encoding="windows-1251")["acc_avg"] == 0.5
    command = "cdplugin audit t.csv --label y --attribute z --pred y"
    refused(command, "--encoding")
    assert shell(f"{command} --encoding cp1251 --json") == 0 and json.loads(capsys.readouterr().out)["acc_avg"] == 1


def test_a_worksheet_that_comes_back_in_windows_1251(refused):
    write(RUSSIAN, "utf-8")
    options = "-d table --dataset_kwargs path=t.csv text=body label=y attribute=z"
    assert shell(f"cdplugin worksheet export sheet.csv {options}") == 0
    write_csv([{**row, "rewrite": "Очень хороший товар, всем советую"} for row in read_csv("sheet.csv")], "sheet.csv")
    Path("sheet.csv").write_bytes(Path("sheet.csv").read_text("utf-8").encode("cp1251"))
    assert shell("cdplugin worksheet import sheet.csv --out rewrites.csv --encoding cp1251") == 0
    assert {row["rewrite"] for row in read_csv("rewrites.csv")} == {"Очень хороший товар, всем советую"}


@pytest.mark.parametrize(
    ("encoding", "phrase"), [("utf-8", "not valid utf-8"), ("russian", "Unknown encoding"), ("hex", "Unknown encoding")]
)
def test_a_wrong_encoding_is_named(encoding, phrase):
    write(RUSSIAN, "cp1251")
    with pytest.raises(UserError, match=phrase):
        Table.read("t.csv", ["body"], encoding=encoding)


def test_a_file_that_mixes_encodings_is_refused():
    Path("t.csv").write_bytes("body,y\nune idée,1\n".encode() + "un café,0\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"mixes UTF-8.*encoding="):
        Table.read("t.csv", ["body"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_short_texts_are_right_or_the_message_names_the_encoding(encoding):
    words = [
        "café",
        "“quoted”",
        "–",
        "ok…",
        "£5",
        "€6",
        "naïve",
        "é",
        "à",
        "ü",
        "ß",
        "½",
        "±",
        "°",
        "²",
        "µ",
        "ÉTÉ",
        "où",
    ]
    rng, n_read = random.Random(0), 0
    for _ in range(150):
        bodies = rng.choices(words, k=rng.choice([1, 2, 3, 20]))
        Path("t.csv").write_bytes("".join(["body,y\n", *(f"{body},1\n" for body in bodies)]).encode(encoding))
        try:
            assert Table.read("t.csv", ["body"]).texts("body") == bodies
            n_read += 1
        except UserError as error:
            assert "encoding=" in str(error) and encoding != "utf-8"
            assert Table.read("t.csv", ["body"], encoding=encoding).texts("body") == bodies
    assert n_read > 50


def test_past_the_sample_a_file_is_refused_and_not_garbled(monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 101)  # it ends inside a character
    start = "body\n" + "é\n" * 10 + "x" + "é" * 99 + "\n"
    Path("t.csv").write_bytes(start.encode())
    assert Table.read("t.csv", ["body"]).texts("body") == start.split()[1:]
    Path("t.csv").write_bytes(start.encode() + "café\n".encode("cp1252"))
    with pytest.raises(UserError, match="name its encoding"):
        Table.read("t.csv", ["body"])
