"""Datasets, as real WILDSDataset classes."""

from cdplugin.core.patches import patch_wilds

patch_wilds()
