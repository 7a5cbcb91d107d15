"""The operations layer: the only caller of the DSI, for both protocols."""
