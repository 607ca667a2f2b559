"""What the tests of real federations share."""

import json
import os
import shlex
import time

import pytest

GUARDED = [
    "/v1/control/start-run",
    "/v1/control/register-node",
    "/v1/control/list-nodes",
    "/v1/fleet/register-node",
    "/v1/fleet/unregister-node",
    "/v1/runtime/acquire-task",
    "/v1/fleet/../control/start-run",
    "/v1/fleet/get-run/..%2F..%2Fcontrol/start-run",
]
NODE_ROUTE = "/v1/fleet/pull-messages"

PROBE = """
import http.client, json, ssl, sys
trust, statuses = ssl.create_default_context(cafile="public/server.crt"), {}
for path in sys.argv[2:]:
    connection = http.client.HTTPSConnection(sys.argv[1], context=trust, timeout=60)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    statuses[path] = connection.getresponse().status
print(json.dumps(statuses))
"""


def assert_guarded(python, proxy):
    """`python` runs Python as a node would. The proxy answers 403, and Flower 401 without a key."""
    statuses = json.loads(python("-c", PROBE, proxy, NODE_ROUTE, *GUARDED))
    assert statuses == {NODE_ROUTE: 401} | dict.fromkeys(GUARDED, 403)


def require(found, name):
    """Skip without a program, except in CI, which installs it."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def pairs(settings):
    """Spell settings as SEPAL_SETTINGS takes them."""
    return shlex.join(f"{key}={json.dumps(value)}" for key, value in settings.items())


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.3)
    return result
