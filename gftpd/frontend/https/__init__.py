"""The front end's part of the HTTPS server, which runs in the nodes."""
