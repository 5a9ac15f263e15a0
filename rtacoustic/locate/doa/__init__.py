"""Direction of arrival (DOA): SRP search, refinement, detection and error bounds."""
