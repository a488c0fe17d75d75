"""Image models: their families, placement and loading, and generating the requests."""
