"""The source and the destination of a copy: local files, a memory buffer or a server."""
