"""Experiments: their settings, run folders, launchers and sweeps."""
