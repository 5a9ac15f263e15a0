"""Training of the multi-source DOA network."""
