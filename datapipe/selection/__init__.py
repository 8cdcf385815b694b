"""Which part of a stored sample is wanted."""
