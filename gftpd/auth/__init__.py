"""Authentication and identity mapping."""
