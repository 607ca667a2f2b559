"""Become a SuperNode with a key of its own. Arguments go to `flower-supernode`.

Without arguments, print the public key for the server's operator.
"""

import os
import sys
from pathlib import Path

from services.keys import node_key

KEY = Path("keys/node")
SUPERNODE = [
    "flower-supernode",
    "--root-certificates=public/server.crt",
    f"--auth-supernode-private-key={KEY}",
]

if __name__ == "__main__":
    print(node_key(KEY).decode(), flush=True)
    if sys.argv[1:]:
        os.execvp(SUPERNODE[0], [*SUPERNODE, *sys.argv[1:]])
