"""What the hosts share of training: the step, stages and refitted heads."""
