"""SuDA: reject models by recovering triggers on shared surrogate data."""
