"""Ways to remove a backdoor from a model."""
