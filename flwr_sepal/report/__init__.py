"""Pages that show what happened in a run, and why."""
