"""Array calibration and locator training from surveyed recordings."""
