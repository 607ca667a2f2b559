"""Examine and repair a finished model, given a little clean data."""
