"""An .npz past a limit is refused in one line, by a process with little memory and time."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

CAPPED = """
import resource, sys, psutil
from flwr_sepal.data.datasets import load_dataset
from flwr_sepal.errors import SetupError

memory = psutil.Process().memory_info().vms + (200 << 20)
seconds = int(sum(psutil.Process().cpu_times()[:2])) + 4
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        load_dataset(path, "")
    except SetupError as error:
        print(error)
"""
CASES = [
    (("u1", (10, 8, 8)), ("i8", (10**10,)), "not one label for each of 10 images"),
    (("u1", (10, 8, 8)), ("f8", (10, 10**9)), "not one label for each of 10 images"),
    (("u1", (10, 8, 8)), ("U100000000", (10,)), "y would take 3.7 GiB"),
    (("u1", (10**6, 8, 8)), ("f8", (10**6, 1000)), "y would take 7.5 GiB"),
    (("u1", (10**8, 4, 4)), ("u1", (10**8,)), "over the limit of 10,000,000"),
    (("f8", (10**6, 32, 32, 3)), ("i8", (10**6,)), "22.9 GiB as float64, over the limit of 4"),
    (("f8", (10**5, 32, 32, 3)), ("i8", (10**5,)), "does not fit in memory"),
]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_huge_arrays_are_refused_before_they_are_unpacked(tmp_path):
    paths = [tmp_path / f"{number}.npz" for number in range(len(CASES))]
    for path, (images, labels, _) in zip(paths, CASES, strict=True):
        with zipfile.ZipFile(path, "w") as archive:
            for key, (dtype, shape) in (("x", images), ("y", labels)):
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                with archive.open(f"{key}.npy", "w") as member:
                    np.lib.format.write_array_header_1_0(member, header)
    command = [sys.executable, "-c", CAPPED, *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    for line, (_, _, cause) in zip(result.stdout.splitlines(), CASES, strict=True):
        assert cause in line
