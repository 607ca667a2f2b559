"""Defenses built from the search, judging and purification parts."""
