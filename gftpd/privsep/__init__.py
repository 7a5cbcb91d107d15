"""Privilege separation: the service account and the per-user helper processes."""
