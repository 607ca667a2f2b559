"""Many experiments at once: the plan, its runs, and its tables."""
