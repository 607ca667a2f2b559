"""Where the services find each other."""

import os
import socket

LINK = ("127.0.0.1", int(os.environ.get("SEPAL_LINK_PORT", "8000")))
"""The SuperLink. Only the server and the proxy share this loopback address."""

SERVER, PROXY_PORT = "server", 8443
"""Where the nodes of compose.yaml find the proxy."""

KEY_PORT = 8001
"""Where such a node shows its public key to the server."""


def listening(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True


def containers(service: str) -> list[str]:
    """Return the address of each running container of a Compose service."""
    try:
        return sorted(set(socket.gethostbyname_ex(service)[2]))
    except OSError:
        return []
