"""From files, frames and arrays to examples, and writing files back. Nothing here imports torch."""
