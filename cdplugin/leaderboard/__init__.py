"""Sweeps, and reports over their runs."""
