"""Source separation by spatial filtering."""
