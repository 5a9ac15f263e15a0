"""Time differences of arrival (TDOA): GCC, peak picking and echo rejection."""
