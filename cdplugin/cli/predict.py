"""cdplugin predict."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command, add_predicting_flags
from cdplugin.core.errors import printable


def add_to(commands: Any) -> None:
    parser = add_command(commands, "predict", predict)
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of a finished run, or any other model that an audit takes")
    add_predicting_flags(parser)
    add("--out", type=Path, required=True, help="a .csv, .tsv, .jsonl or .parquet file")
    add("--adapt", action="store_true", help="estimate the file's mix of groups, and predict for that")
    add("--overwrite", action="store_true")


def predict(run: str, file: Path, out: Path, overwrite: bool, **options: Any) -> None:
    """Add a run's predictions to every row of a file.

    The new columns are pred, and p_CLASS for the probability of each class.
    """
    from cdplugin.predictors.files import predict_file

    given = {name: value for name, value in options.items() if value is not None}
    n_rows = predict_file(run, file, out, overwrite, **given)
    print(printable(f"{out} holds {n_rows:,} rows. With a column of labels, cdplugin audit scores them."))
