"""`soundscape`: one-minute spectra of a deployment, as NetCDF and as a report."""
