"""The adapter for a user's own WILDS checkout."""
