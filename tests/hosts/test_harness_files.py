"""The files of torch.save that other programs wrote: WILDS's models and SubpopBench's MultiNLI."""

import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from cdplugin import UserError
from cdplugin.hosts.subpopbench import read_glue_features
from cdplugin.runs.weights import load_tensors


def save_glue_features(path, tokens, is_zip=False):
    kind = type("InputFeatures", (), {"__module__": "utils_glue"})
    features = [kind() for _ in tokens]
    for one, ids in zip(features, tokens, strict=True):
        vars(one).update(input_ids=ids, input_mask=[1] * len(ids), segment_ids=[0] * len(ids), label_id=2)
    with patch.dict(sys.modules, utils_glue=SimpleNamespace(InputFeatures=kind)):
        torch.save(features, path, _use_new_zipfile_serialization=is_zip)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("is_zip", [False, True])
def test_multinlis_features_are_read_and_nothing_else_is(is_zip):
    save_glue_features("features", [[101, 7], [101, 30_000, 9]], is_zip)
    found = [(one.input_ids, one.input_mask, one.label_id) for one in read_glue_features("features")]
    assert found == [([101, 7], [1, 1], 2), ([101, 30_000, 9], [1, 1, 1], 2)]
    Path("cut").write_bytes(Path("features").read_bytes()[:-30])
    torch.save([MakesAFolder()], "code", _use_new_zipfile_serialization=is_zip)
    for name in ("cut", "code"):
        with pytest.raises(UserError, match=f"{name} is not MultiNLI's features"):
            read_glue_features(name)
    assert not Path("made").exists()


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_a_model_saved_under_either_numpy_loads(package):
    torch.save({"algorithm": {"model.bias": torch.ones(2)}, "best_val_metric": np.float64(0.25)}, "here.pth")
    with zipfile.ZipFile("here.pth") as here, zipfile.ZipFile("there.pth", "w") as there:
        for name in here.namelist():
            there.writestr(name, re.sub(rb"numpy\._?core", package, here.read(name)))
    assert package in Path("there.pth").read_bytes() and load_tensors(Path("there.pth"))["best_val_metric"] == 0.25
    torch.save({"best_val_metric": np.float64(0.25), "more": MakesAFolder()}, "code.pth")
    with pytest.raises(UserError, match="more than tensors"):
        load_tensors(Path("code.pth"))
    assert not Path("made").exists()
