"""Become a SuperNode with a key of its own. Arguments go to `flower-supernode`.

Without arguments, print the public key for the server's operator.
"""

import argparse
import os
import sys
from pathlib import Path

from services import clock
from services.keys import node_key

KEY, CERTIFICATE = Path("keys/node"), Path("public/server.crt")
SUPERNODE = [
    "flower-supernode",
    f"--root-certificates={CERTIFICATE}",
    f"--auth-supernode-private-key={KEY}",
]

if __name__ == "__main__":
    print(node_key(KEY).decode(), flush=True)
    if sys.argv[1:]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--superlink")
        # A refused node ends and Compose restarts it, so every refusal is followed by this check.
        if (server := parser.parse_known_args()[0].superlink) and (
            warning := clock.warning(clock.seconds_ahead(server, CERTIFICATE))
        ):
            print(warning, file=sys.stderr, flush=True)
        os.execvp(SUPERNODE[0], [*SUPERNODE, *sys.argv[1:]])
