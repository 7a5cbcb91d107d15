"""Admission control: transfer slots, priorities and rate limits."""
