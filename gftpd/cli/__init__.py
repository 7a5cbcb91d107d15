"""The `gftpd` command."""
