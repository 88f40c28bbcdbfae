"""cdplugin predict."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command, add_reading_flags
from cdplugin.core.errors import UserError, printable


def add_to(commands: Any) -> None:
    parser = add_command(commands, "predict", predict)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder of a finished run")
    add("file", type=Path, metavar="FILE", help="a table, or a folder of shards or images")
    add("--out", type=Path, required=True, help="a .csv, .tsv, .jsonl or .parquet file")
    add("--text", metavar="COLUMN", help="if it is not the column that the run was trained on; for pairs: a,b")
    add("--image", metavar="COLUMN", help="the same for images")
    add("--overwrite", action="store_true")
    add_reading_flags(parser)


def predict(
    run: Path, file: Path, out: Path, overwrite: bool, encoding: str | None, header: bool | None, **columns: str | None
) -> None:
    """Add a run's predictions to every row of a file.

    The new columns are pred, and p_CLASS for the probability of each class.
    """
    from cdplugin.data.formats.source import Reading
    from cdplugin.data.table_writers import check_format_of
    from cdplugin.data.writing import claim_outputs

    check_format_of(out)
    claim_outputs([out], inputs=[file], overwrite=overwrite)
    from cdplugin.predictors.files import predict_file
    from cdplugin.predictors.run import load_run

    loaded = load_run(run)
    kind = loaded.inputs.kind
    for option, name in columns.items():
        if name is not None and option != kind.option:
            raise UserError(f"--{option} does nothing here, since this run reads {kind.name}. Drop it.")
    column = columns.get(kind.option)
    if header is None:  # a run whose columns have numbers expects files like its own
        header = column is not None or loaded.config.dataset_kwargs.get("header", True)
    n_rows = predict_file(loaded, file, out, column, Reading(encoding, header, finds_every_key=True))
    print(printable(f"{out} holds {n_rows:,} rows. With a column of labels, cdplugin audit scores them."))
