"""The front end: the GridFTP protocol interpreter, and the state that all nodes of an endpoint share."""
