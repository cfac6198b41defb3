import gc
import resource
import weakref
from types import SimpleNamespace as Space

import pytest

from fusion_passes.vllm.hooks import stack, workers
from fusion_passes.vllm.releases import v0_26 as warm_up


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


def test_removing_a_stand_in_leaves_what_was_set_after_it():
    layer = Layer()
    with workers.recording():
        workers.stand_in(layer, "forward", lambda: "ours")
        layer.forward = lambda: "later"
    assert layer.forward() == "later"


def test_a_stand_in_does_not_keep_a_layer_alive():
    layer = Layer()
    workers.stand_in(layer, "forward", layer.forward)
    watched = weakref.ref(layer)
    del layer
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    ("requests", "longest", "expected"), [(4, 145, 580), (100, 128, 8100), (256, 32, 8192)]
)
def test_the_warm_up_gives_no_request_too_many_tokens(requests, longest, expected):
    ranges = [Space(end=64), Space(end=8192)]
    config = Space(
        compilation_config=Space(cudagraph_capture_sizes=[1], get_compile_ranges=lambda: ranges),
        scheduler_config=Space(max_num_seqs=requests),
        model_config=Space(max_model_len=longest),
    )
    runner = Space(_dummy_run=lambda num_tokens, **options: num_tokens)
    warm_up.limit(runner, config)
    assert runner._dummy_run(8192, skip_eplb=True) == expected
    assert runner._dummy_run(num_tokens=8192, is_profile=True) == 8192


def test_calls_with_room_map_no_memory_at_any_depth():
    def most_faults(wrap):
        def deeper(frames, function):
            return deeper(frames - 1, function) if frames else function()

        def faults():
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            for _ in range(100):
                deeper(4, int)
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

        return max(deeper(frames, wrap(faults)) for frames in range(200))

    if most_faults(lambda function: function) < 100:
        pytest.skip("this Python keeps its chunks, or this kernel counts no faults")
    assert most_faults(stack.with_room) < 10
