"""Experiments: settings, launching, and the commands that read models from files."""
