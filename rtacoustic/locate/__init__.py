"""Source localisation: TDOA, DOA and position estimation."""
