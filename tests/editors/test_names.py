from pathlib import Path

import pandas as pd
import pytest

import cdplugin
from cdplugin import UserError
from cdplugin.editors.base import OneOutcomeEditor
from cdplugin.editors.names import EDITORS
from tests.support import shell


class Volume(OneOutcomeEditor):
    def edit(self, x, target):
        return x.removesuffix(" !") + " !" * target


def test_a_new_editor_is_one_class_and_one_entry(monkeypatch, capsys):
    monkeypatch.setitem(EDITORS, "volume", Volume)
    frame = pd.DataFrame({"y": [0, 1] * 100, "split": ["train"] * 120 + ["val"] * 40 + ["test"] * 40})
    frame["loud"], frame["body"] = frame.y, [f"item n{i}" + " !" * y for i, y in enumerate(frame.y)]
    columns = {"text": "body", "label": "y", "attribute": "loud"}

    def flip_rates(algorithm):
        flags = {"model": "bag_of_words", "lr": 0.1, "n_epochs": 3, "log_dir": algorithm, "algorithm": algorithm}
        run = cdplugin.fit(frame, **columns, split="split", editor="volume", **flags)
        audited = cdplugin.audit(frame[160:], model=run, editor="volume")["editors"]["volume"]
        return run.results["splits"]["test_flipped"]["flip_rate"], audited["flip_rate"]

    assert flip_rates("ERM") == (1, 1)
    assert flip_rates("LogitPairing") == (0, 0)
    with pytest.raises(UserError, match="Did you mean 'volume'"):
        cdplugin.audit(frame, model="ERM", editor="volum")
    with pytest.raises(SystemExit):
        shell("cdplugin audit --help")
    assert "volume" in capsys.readouterr().out


def test_an_audit_swaps_a_word_list_between_the_attributes_values_as_a_run_does():
    Path("words.csv").write_text("books,tools,toys\nbook,drill,doll\n")
    frame = pd.DataFrame({"body": ["a book", "a drill"], "topic": ["books", "tools"], "shop": ["east", "west"]})

    def n_edits(attribute):
        found = cdplugin.audit(
            frame, text="body", attribute=attribute, editor="words:words.csv", model=lambda texts: [0] * len(texts)
        )
        return found["editors"]["words:words.csv"]["n_edits"]

    assert [n_edits(attribute) for attribute in ("topic", "shop", None)] == [2, 4, 4]
