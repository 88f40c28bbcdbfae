"""Confirming a shortcut: metrics and flip tests for any model."""
