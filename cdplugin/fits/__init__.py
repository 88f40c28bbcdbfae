"""Removing a shortcut from Python: `fit`, and the scikit-learn estimator."""
