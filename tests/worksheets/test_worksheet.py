import shutil
import subprocess
from pathlib import Path

import pytest

from cdplugin import get_dataset
from tests.support import TABLE, read_csv, review_rows, shell, train, write_csv, write_wilds_amazon

TONE = "-d review_tone --dataset_kwargs n_train=200"
RISKY = ["=1+1", "+49 30", "-5 stars", "@home", "007", "1/2", "TRUE", "'quoted'", "'=x", "3 stars, 50%", "Dec 5"]
EXPORT = f"cdplugin worksheet export sheet.csv {TABLE.replace('--model bag_of_words', '')} --context_model recorded --splits train val test"


@pytest.mark.parametrize("contexts", ["likely", "sample"])
@pytest.mark.slow
def test_a_sheet_names_the_context_to_assume(contexts):
    assert shell(f"cdplugin worksheet export sheet.csv {TONE} --splits train --contexts {contexts}") == 0
    sheet, dataset = read_csv("sheet.csv"), get_dataset("review_tone", n_train=200)
    n_positive = sum(dataset.get_input(i).endswith(("bravo!", "delight!", "thanks!")) for i in range(200))
    assert len(sheet) == 200 + n_positive * (contexts == "likely")
    assert {row["task"] for row in sheet} == {
        f"Suppose the author meant {a}; rewrite it as if {b}." for a, b in (("like", "dislike"), ("dislike", "like"))
    }
    write_csv([{**row, "rewrite": f"as if {row['target']}"} for row in sheet], "sheet.csv")
    assert shell("cdplugin worksheet import sheet.csv") == 0
    train(f"{TONE} editor=rewrites:rewrites.csv --algorithm FullCDA --n_epochs 1")
    assert "In a trial pass, 0 of the " in Path("logs/log.txt").read_text()


def test_import_accounts_for_every_row_and_nothing_is_overwritten(capsys, refused):
    write_csv(review_rows(100))
    shell(EXPORT)
    sheet = [{**row, "rewrite": "new"} for row in read_csv("sheet.csv")]
    sheet[0]["rewrite"], sheet[1]["rewrite"], sheet[2]["text"] = "", sheet[1]["text"], "edited by mistake"
    write_csv(sheet, "sheet.csv")
    assert shell("cdplugin worksheet import sheet.csv") == 0
    out, err = capsys.readouterr()
    assert "Coverage 97.0%: 97 rewritten, 1 blank, 1 unchanged, 1 unknown" in out and "do not match their id: 4" in err
    refused(EXPORT, "your work")
    refused("cdplugin worksheet import sheet.csv --out sheet.csv --overwrite", "is an input")


@pytest.mark.parametrize(
    ("sheet", "options"),
    [
        ("data/reviews.csv", "path=data/reviews.csv"),
        ("link.csv", "path=data/reviews.csv"),
        ("data/reviews.csv", "path=data"),
        ("data/reviews.csv", "'path=data/*.csv'"),
        ("other.csv", "path=data/reviews.csv test_path=./other.csv"),
        ("other.csv", "path=data/reviews.csv editor=rewrites:other.csv"),
    ],
)
def test_an_export_never_replaces_a_file_that_it_reads(sheet, options, refused):
    Path("data").mkdir()
    write_csv(review_rows(100), "data/reviews.csv"), write_csv(review_rows(40), "other.csv")
    Path("link.csv").hardlink_to("data/reviews.csv")
    before, columns = Path(sheet).read_bytes(), "text=body label=rating attribute=topic"
    refused(f"cdplugin worksheet export {sheet} --overwrite -d table --dataset_kwargs {options} {columns}", "an input")
    assert Path(sheet).read_bytes() == before


def test_an_export_never_replaces_a_benchmarks_own_file(refused):
    reviews = write_wilds_amazon() / "reviews.csv"
    before = reviews.read_bytes()
    refused(f"cdplugin worksheet export {reviews} --overwrite -d amazon", "an input")
    assert reviews.read_bytes() == before


@pytest.mark.parametrize("program", [None, "soffice"])
@pytest.mark.slow
def test_text_stays_text(program):
    write_csv([{**row, "body": RISKY[i]} if i < len(RISKY) else row for i, row in enumerate(review_rows(100))])
    shell(EXPORT)
    assert not any(row["text"].startswith(("=", "+", "-", "@", "0")) for row in read_csv("sheet.csv"))
    write_csv([{**row, "rewrite": "'=new"} for row in read_csv("sheet.csv")], "sheet.csv")
    if program:
        if not shutil.which(program):
            pytest.skip("needs LibreOffice Calc")
        for source, form in (("sheet.csv", "xlsx"), ("sheet.xlsx", "csv")):
            subprocess.run(
                [
                    program,
                    f"-env:UserInstallation={Path('profile').resolve().as_uri()}",
                    "--headless",
                    "--convert-to",
                    form,
                    source,
                ],
                check=True,
            )
    for name in ("sheet.csv", "sheet.xlsx")[: 2 if program else 1]:
        assert shell(f"cdplugin worksheet import {name} --overwrite") == 0
        dataset = get_dataset(
            "table", path="reviews.csv", text="body", label="rating", attribute="topic", editor="rewrites:rewrites.csv"
        )
        for i, text in enumerate(RISKY):
            z = dataset.rows.z.codes[i]
            assert dataset.editor.outcomes(text, assumed=z, target=1 - z) == ["=new"], text
