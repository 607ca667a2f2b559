"""The example apps run under Flower's own runtime."""

import re
import subprocess
import uuid

import pytest
from helpers import ROOT
from test_runtime import survivors

from flwr_sepal.lab.launch import free_port, isolated_environment


@pytest.mark.parametrize("name", ["plain", "suda"])
def test_an_example_learns_under_its_defense(name, tmp_path):
    mark = str(uuid.uuid4())
    environment = isolated_environment(tmp_path) | {"MARK": mark, "OMP_NUM_THREADS": "1"}
    environment["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    command = ["flwr", "run", ROOT / "docs" / "examples" / name, "--stream", "-c", "rounds=2"]
    command += ["--federation-config", "num-supernodes=2 client-resources-num-cpus=1"]
    try:
        log = subprocess.check_output(
            command, cwd=tmp_path, env=environment, text=True, timeout=400
        )
    finally:
        for process in survivors(mark):  # Flower's local SuperLink outlives the command
            process.kill()
    assert re.search("'sepal-accepted': [12]", log), log
    assert "do not train on SuDA's surrogate data" not in log
    assert float(re.findall(r"\{'accuracy': ([\d.]+)", log)[-1]) > 0.5
