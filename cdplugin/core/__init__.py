"""What every layer may use: rows, options, the registry, errors, devices, and patches to other code."""
