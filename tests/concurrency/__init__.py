"""Concurrent operations on the same paths: seeded random histories, and single races with a fixed order."""
