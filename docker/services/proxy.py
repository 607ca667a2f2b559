"""Run nginx in front of the SuperLink, for as long as the SuperLink is there."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import Template

from services.keys import tls_identity
from services.network import LINK, PROXY_PORT, SERVER, listening


def main(listen: str = str(PROXY_PORT)) -> int:
    key, certificate = Path("keys/proxy.key").resolve(), Path("public/server.crt").resolve()
    tls_identity(key, certificate, [SERVER, *os.environ.get("SEPAL_HOSTS", "").split()])
    template = Template(Path(__file__).with_name("nginx.conf").read_text())
    link = f"{LINK[0]}:{LINK[1]}"
    config = template.safe_substitute(listen=listen, link=link, key=key, certificate=certificate)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o711)  # started as root, nginx hands its work to another user
        Path(scratch, "nginx.conf").write_text(config)
        with subprocess.Popen(
            ["nginx", "-e", "stderr", "-p", scratch, "-c", "nginx.conf"]
        ) as nginx:
            while nginx.poll() is None and listening(LINK):
                time.sleep(2)
            nginx.terminate()
    return nginx.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
