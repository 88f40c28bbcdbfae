"""Reading, writing and downloading files. Nothing here imports torch."""
