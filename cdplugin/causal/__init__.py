"""Structural models, priors, editors and context models."""
