import os
import shutil

import pytest

from cdplugin.core.errors import UserError
from cdplugin.data.writing import claim_outputs, write_output


def test_an_unchanged_output_is_replaced_also_in_a_copied_folder(tmp_path):
    page = tmp_path / "first" / "page.html"
    claim_outputs([page, None])
    write_output(page, "one\n")
    shutil.copytree(page.parent, tmp_path / "second")
    copy = tmp_path / "second" / "page.html"
    claim_outputs([copy])
    write_output(copy, "two\n")
    claim_outputs([page, copy])
    assert (page.read_text(), copy.read_text()) == ("one\n", "two\n")


def test_a_file_is_not_ours_for_what_it_says_or_once_it_is_edited(tmp_path):
    page, kept = tmp_path / "page.html", tmp_path / "kept.html"
    write_output(page, "written by cdplugin audit")
    shutil.copy(page, kept)
    page.write_text("written by cdplugin audit, with my notes")
    for path in (page, kept):
        with pytest.raises(UserError, match="Choose another --html, or move it"):
            claim_outputs([path], flag="--html")
        with pytest.raises(UserError, match="add --overwrite"):
            claim_outputs([path], overwrite=False)
        claim_outputs([path], overwrite=True)


def test_an_input_is_never_an_output(tmp_path):
    shards, data = tmp_path / "shards", tmp_path / "data.csv"
    shards.mkdir()
    write_output(data, "x\n1\n")
    (tmp_path / "soft.csv").symlink_to(data)
    os.link(data, tmp_path / "hard.csv")
    (shards / "part.csv").symlink_to(data)
    (tmp_path / "door").symlink_to(shards)
    for name in ("data.csv", "soft.csv", "hard.csv", "shards/../data.csv"):
        for source in (data, shards):
            with pytest.raises(UserError, match="is an input"):
                claim_outputs([tmp_path / name], inputs=[None, "org/model", source], overwrite=True)
    with pytest.raises(UserError, match="lies in the input"):
        claim_outputs([tmp_path / "door" / "new" / "more.csv"], inputs=[shards], overwrite=True)
    claim_outputs([shards / "page.html"], inputs=[shards])


def test_places_that_cannot_hold_an_output(tmp_path):
    (tmp_path / "file").touch()
    claim_outputs([tmp_path / "file"])  # as mktemp leaves it
    for paths, message in [
        ([tmp_path], "is a folder"),
        ([tmp_path / "file" / "page.html"], "where a folder is needed"),
        ([tmp_path / "a", tmp_path / "a"], "two outputs"),
    ]:
        with pytest.raises(UserError, match=message):
            claim_outputs(paths, overwrite=True)
