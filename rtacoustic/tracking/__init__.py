"""Multi-source tracking: Kalman filters, assignment and track labels."""
