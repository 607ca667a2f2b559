"""Sepal's own defense, the default."""
