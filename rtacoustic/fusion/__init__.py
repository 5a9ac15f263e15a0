"""Multi-array fusion: source positions by triangulation of bearings."""
