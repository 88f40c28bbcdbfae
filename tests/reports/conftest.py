import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cdplugin.reports.figures import Figure
from tests.reports.boards import HOSTILE
from tests.support import TABLE, review_rows, train, write_csv


@pytest.fixture(autouse=True)
def without_drawing_unless_it_is_about_figures(request, monkeypatch):
    """Drawing takes most of a small report's time."""
    if request.path.name not in ("test_curves.py", "test_pages.py", "test_report.py"):
        monkeypatch.setattr(Figure, "drawn", lambda figure, _: ("", repr(figure.points).encode()))


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rows = [
        {**row, "body": f"{row['topic']} {HOSTILE} n{i}", "topic": row["topic"]} for i, row in enumerate(review_rows())
    ]
    write_csv(rows, folder / "=a|b_%<i>.csv")
    (folder / "swaps.csv").write_text("books,tools\nbooks,tools\n")
    train(
        f"{TABLE} 'path={folder}/=a|b_%<i>.csv' editor=words:{folder}/swaps.csv --algorithm ERM --n_epochs 2 --lr 0.1",
        folder / "logs",
    )
    return folder / "logs"


@pytest.fixture
def add_run(real_run):
    """A copy of a real run, with the given worst-group accuracies by epoch."""
    template = json.loads((real_run / "results.json").read_text())

    def add(algorithm="ERM", seed=0, val=(0.5, 0.4), test=(0.5, 0.5), fingerprint="a", requires=(), **config):
        results, folder = copy.deepcopy(template), Path("runs") / str(len(list(Path("runs").glob("*"))))
        results |= {"algorithm": algorithm, "seed": seed, "best_epoch": int(np.argmax(val))}
        results["requires"] = list(requires)
        results["config"] |= {"algorithm": algorithm, "seed": seed, **config}
        results["data"]["fingerprint"] = fingerprint
        for entry, on_val, on_test in zip(results["history"], val, test, strict=True):
            entry["val_score"] = entry["splits"]["val"]["acc_wg"] = on_val
            entry["splits"]["val"]["is_constant"] = False
            entry["splits"]["test"] |= {"acc_wg": on_test, "is_constant": on_test == 0}
        results["splits"]["test"] |= results["history"][results["best_epoch"]]["splits"]["test"]
        shutil.copytree(real_run, folder, ignore=shutil.ignore_patterns("*.pt", "*.pth"))
        (folder / "results.json").write_text(json.dumps(results))
        return folder

    return add
