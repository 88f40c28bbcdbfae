"""Former names, kept until their callers have moved."""

# ruff: noqa
from cdplugin.data.examples import CHECK, no_attribute
