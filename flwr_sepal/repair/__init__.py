"""Retraction, and the loop that unlearns triggers."""
