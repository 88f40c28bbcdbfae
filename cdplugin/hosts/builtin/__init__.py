"""The runner for people who have only pip."""
