"""Structural models, priors, context models, and the ways to infer an attribute."""
