"""Capturing a CUDA graph, and what a capture that fails leaves behind."""

import contextlib
import gc
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fusion_passes.generate import cuda
from fusion_passes.generate.program import Program

GPU = torch.device("cuda", 0)


@pytest.fixture
def runtime(monkeypatch):
    """Stands for PyTorch 2.11, which tidies up only after a capture that succeeds."""
    state = SimpleNamespace(open_pools=set(), released=[], is_generator_captured=False)

    @contextlib.contextmanager
    def graph(graph, pool, stream, capture_error_mode):
        assert not state.open_pools
        state.open_pools.add(pool)
        state.is_generator_captured = True
        try:
            yield
        except RuntimeError:
            raise RuntimeError("a previous error during capture")  # noqa: B904
        state.open_pools.remove(pool)
        state.is_generator_captured = False

    for name, stand_in in {
        "cuda.graph": graph,
        "cuda.graph_pool_handle": object,
        "cuda.CUDAGraph": Mock(),
        "cuda.Stream": Mock(),
        "cuda.stream": contextlib.nullcontext,
        "zeros": Mock(),
        "_C._cuda_clearCublasWorkspaces": Mock(),
        "_C._cuda_endAllocateToPool": lambda device, pool: state.open_pools.remove(pool),
        "_C._cuda_releasePool": lambda device, pool: state.released.append(pool),
    }.items():
        monkeypatch.setattr(f"torch.{name}", stand_in, raising=False)
    return state


def test_nothing_is_collected_or_captured_beside_a_capture(runtime):
    seen = []
    cuda.capture(lambda: seen.append((gc.isenabled(), cuda.CAPTURE_LOCK.locked())), GPU)
    assert seen == [(False, True)] and gc.isenabled() and not cuda.CAPTURE_LOCK.locked()


def test_a_rejected_capture_is_undone_reported_and_not_tried_again(runtime):
    notes = []
    program = Program(Mock(), None, notes.append)
    for results in ([None, RuntimeError("it waits\nfor the GPU"), None], [None, None]):
        program.unbind()
        program._device, program._work = GPU, Mock(side_effect=results)
        program.run()
        program.run()
        assert program._work.call_count == len(results)
    assert notes == ["the step runs without a CUDA graph: RuntimeError: it waits"]
    assert not runtime.open_pools and len(runtime.released) == 1
    assert not runtime.is_generator_captured and gc.isenabled()


@pytest.mark.gpu
def test_the_gpu_is_usable_after_a_rejected_capture():
    count = torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        cuda.capture(lambda: (count + 1).item(), count.device)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(1, device="cuda") < 1
    torch.cuda.empty_cache()
    replay = cuda.capture(lambda: count.add_(1), count.device)
    replay()
    assert count.item() == 1
