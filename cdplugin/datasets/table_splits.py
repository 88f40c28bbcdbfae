"""Former names, kept until their callers have moved."""

# ruff: noqa
from types import SimpleNamespace

from cdplugin.data.examples import Examples


def given_splits(table, column):  # type: ignore
    return Examples.given_splits(SimpleNamespace(table=table, spec=SimpleNamespace(split=column)))


table_splits = None
