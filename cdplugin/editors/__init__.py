"""Editors put an input into another context."""
