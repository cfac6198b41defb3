import pytest
import torch

from tools import four_bit
from tools.bench import kernel_list, sharing
from tools.bench.jobs import Choices


def test_shared_weights_go_round_enough_distinct_ones(monkeypatch):
    monkeypatch.setattr(sharing, "choices", lambda: Choices(share_weights=True))
    monkeypatch.setattr(sharing, "_DISTINCT_BYTES", 3 * 2**20)
    with sharing.shared_weights():
        layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(7)))
    places = [layer.weight.data_ptr() for layer in layers]
    assert [places.index(each) for each in places] == [0, 1, 2, 0, 1, 2, 0]
    assert sharing.saved_bytes(layers) == 4 * 2**20


def test_a_kernel_is_charged_from_the_end_of_the_one_before():
    step = [("spin_kernel", 0, 1), ("a", 1, 3), ("b", 2, 6), ("a", 6, 8)]
    launches = [(name, start + at, end + at) for at in (0, 10, 20) for name, start, end in step]
    launches[-1] = "a", 26, 900  # Another process interrupted it.
    lines = [" ".join(line.split()) for line in kernel_list.summarise(launches)]
    assert lines == ["7.0 us 3 x in all", "4.0 us 2 x a", "3.0 us 1 x b"]


@pytest.mark.parametrize("name", ["AWQ", "GPTQ act-order", "W4A16 by 32", "NVFP4", "MXFP4"])
def test_a_4_bit_checkpoint_stands_for_weights_that_bfloat16_holds(name):
    weight = 0.03 * torch.randn(64, 256, dtype=torch.bfloat16)
    _, meant = four_bit.packed(weight, name)
    assert torch.equal(meant.bfloat16().float(), meant)
    assert 0.05 < (meant - weight).norm() / meant.norm() < 0.13
