"""The messages between the front end and its data nodes."""
