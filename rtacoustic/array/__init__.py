"""Array geometry and the source region."""
