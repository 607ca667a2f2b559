"""The ServerApp: settings, then a strategy, then rounds, then a run folder."""
