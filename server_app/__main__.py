"""What the `sepal` command asks of the app, over standard input and output.

``check`` validates a list of experiments. ``local`` runs one on the in-process Grid.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import torch

from flwr_sepal.errors import SetupError
from flwr_sepal.lab.settings import Settings
from server_app.preflight import check


def _verdict(values: dict[str, Any], with_data: bool) -> dict[str, Any]:
    try:
        settings = check(values, with_data=with_data)
    except SetupError as error:
        return {"problems": error.problems}
    return {"settings": settings.on_nodes(settings.nodes).model_dump(mode="json")}


def main(command: str, request: dict[str, Any]) -> None:
    if command == "check":
        with redirect_stdout(sys.stderr):
            verdicts = [_verdict(each, request["with-data"]) for each in request["experiments"]]
        json.dump({"verdicts": verdicts, "gpus": torch.cuda.device_count()}, sys.stdout)
    else:
        from client_app.app import app as client
        from flwr_sepal.flower.local import run_locally
        from server_app.app import app as server

        settings = Settings.parse(request)
        run_locally(server, client, settings.nodes, settings.run_config())


if __name__ == "__main__":
    main(sys.argv[1], json.load(sys.stdin))
