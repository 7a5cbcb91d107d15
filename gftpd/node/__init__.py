"""The data node: it holds the data connections and calls the DSI."""
