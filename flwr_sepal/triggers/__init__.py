"""Recovered triggers, the searches for them, and the images to search on."""
