"""Classifiers by name, their preprocessing, and the fast paths."""
