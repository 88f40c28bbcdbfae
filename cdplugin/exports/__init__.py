"""Shipping a model as a folder that needs no cdplugin."""
