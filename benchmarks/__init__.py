"""Stored run records, and the script that publishes them."""
