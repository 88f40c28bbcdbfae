"""STOPGAP until the callers import from rewrites."""

from cdplugin.editors.rewrites import LARGEST_LISTED_SET, pair_editor  # noqa: F401
