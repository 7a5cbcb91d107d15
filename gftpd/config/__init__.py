"""The configuration schema and its parser. The attribute names of the structs are the TOML keys."""
