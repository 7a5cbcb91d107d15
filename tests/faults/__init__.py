"""Restart, crashes and remote nodes. For a long campaign: `python -m tests.faults --help`."""
