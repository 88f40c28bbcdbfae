"""cdplugin predict."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command, add_reading_flags
from cdplugin.core.errors import printable


def add_to(commands: Any) -> None:
    parser = add_command(commands, "predict", predict)
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of a finished run, or any other model that an audit takes")
    add("file", type=Path, metavar="FILE", help="a table, or a folder of shards or images")
    add("--out", type=Path, required=True, help="a .csv, .tsv, .jsonl or .parquet file")
    add("--text", metavar="COLUMN", help="if it is not the column that the run was trained on; for pairs: a,b")
    add("--image", metavar="COLUMN", help="the same for images")
    add("--overwrite", action="store_true")
    add_reading_flags(parser)


def predict(run: str, file: Path, out: Path, overwrite: bool, **options: object) -> None:
    """Add a run's predictions to every row of a file.

    The new columns are pred, and p_CLASS for the probability of each class.
    """
    from cdplugin.predictors.files import predict_file

    given = {name: value for name, value in options.items() if value is not None}
    n_rows = predict_file(run, file, out, overwrite, **given)
    print(printable(f"{out} holds {n_rows:,} rows. With a column of labels, cdplugin audit scores them."))
