"""Former names, kept until their callers have moved."""

# ruff: noqa
from cdplugin.data.spec import COLUMN_OPTIONS
from cdplugin.data.spec import _with_names as table_options
