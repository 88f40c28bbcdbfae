"""Spellings that may be different codes are never one value, and accidents of typing are."""

from pathlib import Path

import pandas as pd
import pytest

from cdplugin import UserError, audit
from cdplugin.data.spellings import check_spellings


@pytest.mark.parametrize(
    "spellings",
    ["0042 42", "007 07", "2.30 2.3", "2,30 2,3", "2E1 20", "Ni NI", "b B", "No NO", "m M", "mSv MSv", "xK3pQa Xk3Pqa"],
)
def test_codes_in_one_column_are_ambiguous(spellings):
    one, other = spellings.split()
    with pytest.raises(UserError, match=f"row 2: 'code' is '{other}', which is ambiguous.*'{one}' of row 0.*rename"):
        check_spellings("code", [one, "else", other], "row {}".format)


def test_an_audit_refuses_codes_in_any_column(refused):
    Path("parts.csv").write_text("part,bin,guess,plain\n0042,a,0042,7\n42,b,0042,7\n7,a,42,0042\n")
    refused("cdplugin audit parts.csv --label part --pred plain", "ambiguous", "line 3", "'0042'", "'42'")
    refused("cdplugin audit parts.csv --label plain --pred guess", "ambiguous", "line 4")
    refused("cdplugin audit parts.csv --label bin --pred bin --attribute part", "ambiguous")
    with pytest.raises(UserError, match="ambiguous"):  # merged, they would hide every flip
        model = lambda texts: ["Ni" if "she" in text else "NI" for text in texts]  # noqa: E731
        audit(pd.DataFrame({"body": ["he left"]}), text="body", editor="gender", model=model)


@pytest.mark.parametrize(
    ("label", "pred"),
    [
        (["1", "2", "2", "1"], [1.0, 2.0, 2.0, 2.0]),
        (["Good", "good", "BAD", " bad "], ["GOOD", "Good", "bad", "good"]),
        (["YES", "yes", "NO", "No"], ["yes", "yes", "no", "yes"]),
        (["UK", "uk", "US", "us"], ["UK", "UK", "US", "UK"]),
        (["0.50", "0.50", "0.25", "0.25"], [".5", ".5", ".25", ".5"]),
        (["01", "01", "10", "10"], [1, 1, 10, 1]),
    ],
)
def test_accidents_are_one_value(label, pred):
    assert audit(label=label, pred=pred)["acc_avg"] == 0.75


def test_a_prediction_that_stands_out_from_the_labels_spelling_may_be_another_code():
    with pytest.raises(UserError, match="'42', which is ambiguous: it may be the label '0042'"):
        audit(label=["0042", "0042", "0051"], pred=["42", "0051", "0051"])
