"""Keep a SuperNode of compose.yaml connected, for as long as the server's container runs.

It shares the server's host, and so its clock. services.site checks the clock of another host.
"""

import sys
import threading
import time
from pathlib import Path

from flwr_sepal.lab.processes import Supervisor
from services.enrolment import answer
from services.keys import node_key
from services.network import PROXY_PORT, SERVER, containers, listening
from services.site import KEY, SUPERNODE

_PARTITION = Path("keys/partition")
_REJOIN_SECONDS = 65
"""Flower refuses a node that died until its last heartbeat is a minute old. Coming back a little
later than that lets the server give up on the message that the node lost."""


def main(role: str) -> None:
    threading.Thread(target=answer, args=(node_key(KEY), _PARTITION), daemon=True).start()
    not_before = 0.0
    while _server_stays():
        if time.monotonic() > not_before and listening((SERVER, PROXY_PORT)):
            _serve(role)
            not_before = time.monotonic() + _REJOIN_SECONDS


def _serve(role: str) -> None:
    if not _PARTITION.exists():
        sys.exit("Sepal admits nodes only before a run starts; this one came too late")
    malicious = "true" if role == "malicious" else "false"
    config = f"partition-id={int(_PARTITION.read_text())} malicious={malicious}"
    with Supervisor() as supervisor:
        node = supervisor.start(
            [*SUPERNODE, f"--superlink={SERVER}:{PROXY_PORT}", f"--node-config={config}"]
        )
        while node.poll() is None and _server_stays():
            supervisor.track()


def _server_stays() -> bool:
    """Wait a moment, and tell whether the server runs. One failed lookup proves nothing."""
    for _ in range(3):
        time.sleep(1)
        if containers(SERVER):
            return True
    return False


if __name__ == "__main__":
    main(sys.argv[1])
