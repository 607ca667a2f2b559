"""The benchmarks run, at a size that says nothing of speed."""

import subprocess
import sys

from helpers import ROOT, backdoored_cnn

from benchmarks import cleanse, large, searching
from flwr_sepal.nn.classifier import Classifier


def test_the_plain_loop_finds_a_backdoor(fashion):
    model = Classifier(backdoored_cnn(fashion.train[:4000], 7), (1, 28, 28))
    sizes = cleanse.trigger_sizes(model, fashion.test[:16].to("cpu").images, steps=40)
    assert sizes.index(min(sizes)) == 7


def test_the_parts_that_play_runs(tiny_data, tmp_path):
    base = {"dataset": tiny_data, "clients": 2, "rounds": 1, "attack": "poison"}
    assert min(searching.cost(tmp_path, base).values()) > 0
    figures = searching.search(tmp_path, base, steps=2)
    assert sorted(each["role"] for each in figures["rejections"]) == ["attacker", "honest"]


def test_the_parts_with_made_up_replies(tmp_path):
    assert set(large.overhead(tmp_path, "cnn")) == {"bare", "defended"}
    assert len(large.memory(tmp_path, "cnn", 2)["peaks"]) == 2


def test_the_gpu_command_needs_no_ray():
    code = "import sys; sys.modules['ray'] = None; import benchmarks.gpu, benchmarks.searching"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
