"""One handler for each HTTP and WebDAV method."""
