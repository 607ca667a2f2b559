"""`scan` and `purify`, for a finished model."""
