import gc
import weakref

import pytest

from fusion_passes.vllm import workers


class Layer:
    def forward(self):
        return "theirs"


def test_recorded_stand_ins_can_be_removed_and_are_after_an_error():
    layer = Layer()
    with workers.recording() as stand_ins:
        workers.stand_in(layer, "forward", lambda: "ours")
        undo = stand_ins.pop_all().close
    assert layer.forward() == "ours"
    undo()
    assert layer.forward() == "theirs"
    with pytest.raises(KeyError), workers.recording():
        workers.stand_in(layer, "forward", lambda: "ours")
        raise KeyError
    assert layer.forward() == "theirs"


def test_a_stand_in_does_not_keep_a_layer_alive():
    layer = Layer()
    workers.stand_in(layer, "forward", layer.forward)
    watched = weakref.ref(layer)
    del layer
    gc.collect()
    assert watched() is None
