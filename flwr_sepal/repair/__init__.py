"""Retraction, unlearning, and the check that a repair did no harm."""
