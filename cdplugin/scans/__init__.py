"""Finding a shortcut: the cues that a model leans on."""
