"""The files that `gftpd dsi new` fills in."""
