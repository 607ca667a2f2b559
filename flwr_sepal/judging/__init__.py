"""Tests that turn measurements into verdicts."""
