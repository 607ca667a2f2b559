"""Compare a site's clock with the server's. Flower refuses a node whose clock is off, and says
only that its authentication failed."""

import http.client
import ssl
import time
from email.utils import parsedate_to_datetime
from pathlib import Path

from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

_FAST, _SLOW = SYSTEM_TIME_TOLERANCE, SYSTEM_TIME_TOLERANCE + TIMESTAMP_TOLERANCE


def seconds_ahead(server: str, certificate: Path) -> float | None:
    """Read the proxy's `Date` header, to about a second. None if the proxy is not there yet."""
    try:
        trust = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection(server, timeout=10, context=trust)
        connection.request("HEAD", "/")
        with connection.getresponse() as response:
            # The header leaves out the fraction of its second.
            return time.time() - parsedate_to_datetime(response.headers["Date"]).timestamp() - 0.5
    except OSError, ValueError, http.client.HTTPException:
        return None  # the SuperNode waits for the server, or names this fault itself


def warning(ahead: float | None) -> str | None:
    if ahead is None or 1 - _SLOW < ahead < _FAST - 1:
        return None
    return (
        f"Sepal: this host's clock is about {abs(ahead):.0f} s "
        f"{'ahead of' if ahead > 0 else 'behind'} the server's. Flower refuses a node that is "
        f"{_FAST} s ahead or {_SLOW} s behind, and the node then shuts down; "
        "synchronize both clocks, for example with NTP"
    )
