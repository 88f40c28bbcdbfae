"""Boards and pages over finished runs."""
