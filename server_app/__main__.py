"""Run one experiment on the in-process Grid. Its settings are JSON on standard input."""

import json
import sys

from client_app.app import app as client
from flwr_sepal.lab import Settings, run_locally
from server_app.app import app as server

if __name__ == "__main__":
    settings = Settings.parse(json.load(sys.stdin))
    run_locally(server, client, settings.nodes, settings.run_config())
