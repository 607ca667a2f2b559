"""Image data sets, and their division among clients."""
