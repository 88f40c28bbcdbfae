"""Metrics as plain functions of one Predictions record. Nothing here imports torch."""
