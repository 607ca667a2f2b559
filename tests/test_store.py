"""Stored files: little is written twice, and damage is never read as if it were data."""

import shutil

import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from flwr_sepal import SetupError
from flwr_sepal.store.checkpoint import Checkpoint
from flwr_sepal.store.data_key import data_key
from flwr_sepal.store.folder import RunFolder, summarize


def pack_sizes(checkpoint):
    return {file.name: file.stat().st_size for file in checkpoint.path.glob("*.safetensors")}


def test_a_change_that_torch_does_not_count_is_saved(tmp_path):
    checkpoint, tensor = Checkpoint(tmp_path), torch.zeros(3)
    checkpoint.save(tensor)
    tensor.numpy()[0], tensor.data[1] = 1, 2
    checkpoint.save(tensor)
    assert Checkpoint(tmp_path).load().tolist() == [1, 2, 0]


def test_equal_content_is_written_once_even_by_a_resumed_run(tmp_path):
    large = torch.rand(10_000)
    Checkpoint(tmp_path).save([large, large.clone()])
    resumed = Checkpoint(tmp_path)
    first, second = resumed.load()
    assert first.data_ptr() != second.data_ptr()
    before = pack_sizes(resumed)
    resumed.save([first.clone(), torch.ones(2)])
    assert before.items() < pack_sizes(resumed).items()
    assert sum(pack_sizes(resumed).values()) < large.nbytes + 1000


def test_every_kind_of_tensor_comes_back(tmp_path):
    grid = torch.arange(12.0).view(3, 4)
    tensors = [grid, grid.T, grid[1], grid[:1, 1], grid[:0], grid[0, 0].expand(2), grid > 3]
    with torch.inference_mode():
        tensors += [torch.tensor(7), grid.bfloat16(), grid.view(torch.int32), grid.view(4, 3)]
    Checkpoint(tmp_path).save(tensors)
    torch.testing.assert_close(Checkpoint(tmp_path).load(), tensors, rtol=0, atol=0)


def test_the_data_key_tells_apart_what_has_the_same_bytes():
    zeros = torch.zeros(4)
    others = [zeros], [zeros.view(2, 2)], [zeros.int()], zeros.split(2)
    assert len({data_key(*tensors) for tensors in others}) == len(others)
    grid = torch.rand(3, 4)
    assert data_key(grid.T) == data_key(grid.T.contiguous())


@pytest.mark.parametrize("pattern", ["state.json", "*.safetensors"])
def test_no_changed_byte_of_a_checkpoint_changes_what_it_loads(tmp_path, pattern):
    state = {"round": 3, "model": torch.arange(1.0, 7).view(2, 3)}
    Checkpoint(tmp_path).save(state)
    (file,) = tmp_path.glob(pattern)
    whole, refusals = file.read_bytes(), 0
    for at, byte in enumerate(whole):
        for wrong in {0, byte ^ 1, byte ^ 128} - {byte}:
            file.write_bytes(whole[:at] + bytes([wrong]) + whole[at + 1 :])
            try:
                torch.testing.assert_close(Checkpoint(tmp_path).load(), state, rtol=0, atol=0)
            except SetupError:
                refusals += 1
    assert refusals > 2 * len(whole)
    file.write_bytes(bytes(len(whole)))
    with pytest.raises(SetupError, match="is damaged"):
        Checkpoint(tmp_path).load()


def test_a_checkpoint_without_checksums_opens_and_gains_them(tmp_path):
    path = shutil.copytree(ROOT / "tests/stored/format-1/run/checkpoint", tmp_path / "c")
    checkpoint = Checkpoint(path)
    before, state = pack_sizes(checkpoint), checkpoint.load()
    checkpoint.save(state)
    assert pack_sizes(checkpoint) == before
    torch.testing.assert_close(Checkpoint(path).load()["model"], state["model"])
    (pack,) = path.glob("*.safetensors")
    pack.write_bytes(pack.read_bytes()[:-100_000] + bytes(100_000))
    with pytest.raises(SetupError, match="does not match its checksum"):
        Checkpoint(path).load()


@given(st.sampled_from([b"\0" * 40, b"\0" * 41, b'{"round": 3', b'\0\0"round": 3}']), st.booleans())
def test_what_a_crash_leaves_after_the_last_round_is_dropped(tmp_path_factory, torn, ended):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    for number in (1, 2):
        folder.add_round({"round": number})
    with (folder.path / "rounds.jsonl").open("ab") as file:
        file.write(torn + b"\n" * ended)
    with pytest.raises(SetupError, match="lacks rounds"):
        folder.begin({}, rounds_done=3)
    folder.begin({}, rounds_done=2)
    folder.add_round({"round": 3})
    assert [row["round"] for row in folder.rounds()] == [1, 2, 3]


def test_damage_that_no_crash_explains_is_named(tmp_path):
    folder, log = RunFolder(tmp_path), tmp_path / "rounds.jsonl"
    log.write_bytes(b'{"round": 1}\n\0\0\0\0\n{"round": 3}\n')
    with pytest.raises(SetupError, match=r"line 2 of .*rounds\.jsonl is damaged"):
        folder.rounds()
    log.write_bytes(b'{"round": 1}\n\0\0\0\0\n')
    (tmp_path / "summary.json").write_bytes(bytes(9))
    with pytest.raises(SetupError, match="line 2"):
        folder.rounds()
    with pytest.raises(SetupError, match=r"summary\.json is damaged"):
        folder.summary()


def test_a_summary_has_the_final_model_beside_the_mean():
    (row,) = RunFolder(ROOT / "tests/stored/format-1/run").rounds()
    summary = summarize([row | {"attack_success_rate": each} for each in (50, 1, 1, 1, 1, 91)])
    assert (summary["attack_success_rate"], summary["final_attack_success_rate"]) == (19, 91)
