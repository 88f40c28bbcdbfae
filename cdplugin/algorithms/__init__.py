"""One method a file. An algorithm owns no model, optimiser, device or loop."""
