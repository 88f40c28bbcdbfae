"""Former names, kept until their callers have moved."""

# ruff: noqa
from cdplugin.data import spec
from cdplugin.data.spec import as_array, named_columns, order_conflict


def one_column(name, given):  # type: ignore
    return spec.one_column(name, given).tolist()
