"""Training loops that run our algorithms. No host imports another."""
