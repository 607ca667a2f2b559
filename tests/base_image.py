"""A base image for the Dockerfile, made from this machine's programs without any registry.

It stands in for a Python image that has the dependencies installed. To stay small it holds only
their metadata and the build tools; containers mount the packages themselves at `MOUNT`.
"""

import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

PACKAGES, MOUNT = Path(sysconfig.get_path("purelib")), "/opt/packages"
PROGRAMS = ("sh", "chmod", "chown", "find", "mkdir", "nginx")
_BUILD_TOOLS = (
    "pip",
    "hatchling",
    "packaging",
    "pathspec",
    "pluggy",
    "trove_classifiers",
    "tomlkit",
)
_SETTINGS = [
    "ENV PATH=/usr/local/bin:/bin",
    "ENV PIP_NO_INDEX=1",
    "ENV PIP_NO_BUILD_ISOLATION=false",  # pip reads this one inverted
]


def make_base(client, name, scratch):
    with tarfile.open(scratch / "base.tar", "w", dereference=True) as tar:
        _fill(tar)
    client.api.import_image_from_file(str(scratch / "base.tar"), name, changes=_SETTINGS)
    (scratch / "base.tar").unlink()


def _fill(tar):
    def write(name, text):
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = len(text.encode()), 0o755
        tar.addfile(entry, io.BytesIO(text.encode()))

    stdlib = Path(sysconfig.get_path("stdlib"))
    home = f"usr/local/lib/{stdlib.name}"
    programs = {f"bin/{name}": shutil.which(name) for name in PROGRAMS}
    programs["usr/local/bin/python"] = sys.executable
    for name, path in programs.items():
        tar.add(path, name)
    for path in stdlib.iterdir():
        if path.name not in ("site-packages", "test") and not path.name.startswith("config-"):
            tar.add(path, f"{home}/{path.name}")
    native = [*stdlib.glob("lib-dynload/*.so"), *PACKAGES.glob("torch/lib/libtorch_cpu.so")]
    for library in _libraries([*programs.values(), *native]):
        # A Python that brings its own libraries looks for them beside itself.
        own = str(library.parent.resolve() / library.name)
        moved = own.replace(str(Path(sys.base_prefix).resolve()), "/usr/local", 1)
        tar.add(library, moved if sys.base_prefix != "/usr" and moved != own else library)

    write(f"{home}/site-packages/mounted.pth", MOUNT)
    metadata = [p for p in PACKAGES.glob("*.dist-info/METADATA") if "sepal" not in p.parent.name]
    for path in [*metadata, *(PACKAGES / name for name in _BUILD_TOOLS)]:
        if path.exists():
            tar.add(path, f"{MOUNT}/{path.relative_to(PACKAGES)}")
    for script in Path(sysconfig.get_path("scripts")).glob("fl[ow][wr]*"):
        body = script.read_text().partition("\n")[2]
        write(f"usr/local/bin/{script.name}", f"#!/usr/local/bin/python\n{body}")
    scratch = tarfile.TarInfo("tmp")
    scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
    tar.addfile(scratch)
    write("etc/passwd", "root:x:0:0::/:/bin/sh\n")
    write("etc/group", "root:x:0:\n")


def _libraries(binaries):
    """List the system's shared libraries that the binaries load, and the rest of libc's."""
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    found = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    libc = next(path.parent for path in found if path.name.startswith("libc.so"))
    for name in ("dl", "pthread", "rt", "util", "resolv", "nss_dns", "nss_files"):
        found |= set(libc.glob(f"lib{name}.so.*"))
    return {path for path in found if PACKAGES not in path.parents}
