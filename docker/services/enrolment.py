"""The server calls each node container once: it gives a partition, and takes one public key.

Nodes cannot call the server for this, so none can add a second identity.
"""

import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from services.network import KEY_PORT, SERVER, containers

_LONGEST_KEY = 1024
_PATIENCE_SECONDS = 5


def collect(replicas: Mapping[str, int], timeout: float) -> dict[str, bytes]:
    """Return public keys by node name, once each service has its number or time is up."""
    free = {
        service: [sum(list(replicas.values())[:place]) + index for index in range(count)]
        for place, (service, count) in enumerate(replicas.items())
    }
    keys: dict[str, bytes] = {}
    called, deadline = set(), time.monotonic() + timeout
    while any(free.values()) and time.monotonic() < deadline:
        for service, partitions in free.items():
            for address in containers(service) if partitions else ():
                if partitions and address not in called and (key := _call(address, partitions[0])):
                    called.add(address)
                    keys[f"{service}-{partitions.pop(0)}"] = key
        time.sleep(1)
    return keys


def answer(public_key: bytes, partition_path: Path) -> None:
    """Take the server's calls for ever."""
    with socket.create_server(("", KEY_PORT)) as listener:
        while True:
            connection, (caller, _) = listener.accept()
            with connection, suppress(OSError):
                if caller in containers(SERVER):
                    connection.settimeout(_PATIENCE_SECONDS)
                    partition_path.write_bytes(connection.recv(16))
                    connection.sendall(public_key)


def _call(address: str, partition: int) -> bytes | None:
    try:
        with socket.create_connection((address, KEY_PORT), _PATIENCE_SECONDS) as connection:
            connection.sendall(b"%d" % partition)
            return connection.recv(_LONGEST_KEY)
    except OSError:
        return None
