"""TCP and TLS connections, data channels, and the MODE E sender and receiver."""
