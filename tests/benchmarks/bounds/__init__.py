"""Minimal programs that show the best time that a kind of work allows."""
