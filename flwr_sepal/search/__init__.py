"""Ways to recover a trigger from a model."""
