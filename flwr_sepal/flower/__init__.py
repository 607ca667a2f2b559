"""The layer that speaks Flower's Message API."""
