"""Metrics, the status page, the health check and the transfer log."""
