"""GSI security contexts and delegation, without I/O."""
