"""Codecs for the GridFTP control and data channels, without I/O."""
