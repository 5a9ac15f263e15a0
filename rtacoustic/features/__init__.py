"""Named, gain-invariant feature sets of one mono window."""
