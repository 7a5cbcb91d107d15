"""The data nodes: how they are started, linked and chosen."""
