"""Position from TDOAs: the BP network and weighted least squares."""
