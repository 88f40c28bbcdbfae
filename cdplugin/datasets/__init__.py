"""Datasets, as real WILDSDataset classes."""

from cdplugin.mends import mend_wilds

mend_wilds()
