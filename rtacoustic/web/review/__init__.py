"""The routes and audio rendering for reviewing stored events."""
