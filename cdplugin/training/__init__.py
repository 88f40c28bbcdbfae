"""What the hosts share: the parts of a run, and its training step."""
