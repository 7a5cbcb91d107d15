"""The HTTPS server of a data node: WebDAV and third-party copy."""
