"""What every host shares: flags, settings, the run folder and its results."""
