"""Find and remove a backdoor in a finished model, with a little clean data."""
