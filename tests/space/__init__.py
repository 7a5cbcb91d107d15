"""Usage, quotas and `gftpd scan`."""
