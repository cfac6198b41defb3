"""vLLM's own op, which runs `F.linear` for a shape or a card that it has not tuned."""

import pytest
import torch
import torch.nn.functional as F

from fusion_passes.testing import RecordingBackend
from tests.harness import check, parameter, randn
from tests.patterns.spellings import norm

pytestmark = [pytest.mark.slow, pytest.mark.newest]


@pytest.fixture(scope="module")
def skinny():
    import vllm.model_executor.layers.utils  # noqa: F401

    if not hasattr(torch.ops.vllm, "cuda_skinny_unquantized_gemm"):
        pytest.skip("this vLLM has no such op")
    with torch.library._scoped_library("vllm", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(
            "vllm::cuda_skinny_unquantized_gemm", "CPU"
        ):
            library.impl("cuda_skinny_unquantized_gemm", lambda x, w: F.linear(x, w), "CPU")
        yield torch.ops.vllm.cuda_skinny_unquantized_gemm.default


def test_it_is_fused_only_by_force(skinny):
    def block(x, gain, up, down):
        return F.linear(skinny(norm(x, gain), up), down)

    weights = (parameter(randn(*shape, scale=0.2)) for shape in ((48, 32), (32, 48)))
    inputs = randn(1, 32), randn(32), *weights
    forced = check(block, *inputs, passes=["fused_linear"])
    first, _ = forced.calls(torch.ops.fusion.fused_linear.default)
    assert first.kwargs["norm"] and not forced.calls(skinny)

    usual = check(block, *inputs, backend=RecordingBackend(["fused_linear"], False, "B200"))
    assert len(usual.calls(skinny)) == 1 and usual.report.counts == {"fused_linear": 1}
    assert any("vLLM has tuned a kernel" in reason for _, reason in usual.reasons)


def test_a_router_on_it_stays_too(skinny):
    def router(x, weight):
        return skinny(x, weight).float().softmax(-1).topk(2)

    inputs = randn(1, 32), parameter(randn(8, 32))
    for force in (True, False):
        backend = RecordingBackend(["moe"], force, "B200")
        torch.compile(router, backend=backend)(*inputs)
        assert len(backend.calls(torch.ops.fusion.router_linear.default)) == force
        assert len(backend.calls(skinny)) == (not force)
