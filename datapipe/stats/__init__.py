"""One pass over the data for means, deviations and ranges."""
