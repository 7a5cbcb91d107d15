"""The front end's side of the state store: it runs the requests of the nodes, and expires records."""
