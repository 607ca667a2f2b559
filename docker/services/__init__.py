"""What the containers run. Paths start at the working folder."""
