"""Section 5 of the augmentation paper: a sheet that names the context to assume, for people or a language model."""

from cdplugin.api.worksheets.exporting import export_sheet
from cdplugin.api.worksheets.importing import import_sheet
from cdplugin.api.worksheets.sheet import COLUMNS

__all__ = ["COLUMNS", "export_sheet", "import_sheet"]
