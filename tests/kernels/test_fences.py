"""Under Inductor's `triton.enable_pdl`, its kernels must still wait for ours."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_kernels.runtime import fences
from tests.harness import randn

ops = torch.ops.fusion
PDL = {"triton.enable_pdl": True, "fx_graph_cache": False}
PDL |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}


@pytest.mark.slow
@pytest.mark.parametrize(("cut", "count"), [(0, 1), (2, 2)])
def test_a_fence_comes_only_before_what_may_not_wait(monkeypatch, cut, count):
    def function(x):
        x = ops.rms_norm(ops.rms_norm(x))
        return ops.rms_norm(x.narrow(0, 0, len(x) - cut) * 2)  # With a cut, it could be empty.

    monkeypatch.setattr(fences, "card_of", lambda device: HOPPER)
    monkeypatch.setattr(fences, "FENCE", "pass  # A fence.")
    x = randn(5, 16)
    torch._dynamo.mark_dynamic(x, 0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        _, (code,) = run_and_get_code(torch.compile(function, options=PDL, fullgraph=True), x)
    assert code.count(fences.FENCE) == count


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["backend", "bare pass"])
def test_a_kernel_on_the_cpu_does_not_stand_for_a_wait(host):
    def function(x, weight, on_cpu):
        y = torch.nn.functional.linear(x, weight)
        return on_cpu + 1, y.flip(1)

    if host == "backend":
        compiled = torch.compile(function, backend=fusion_passes.backend(force=True), options=PDL)
    else:
        bare = {"post_grad_custom_post_pass": fusion_passes.pipeline.Pipeline(force=True)}
        compiled = torch.compile(function, options=PDL | bare)
    weight, on_cpu = randn(32768, 4096, scale=1 / 64), torch.zeros(4)
    _, (code,) = run_and_get_code(compiled, randn(1, 4096), weight, on_cpu)
    for x in randn(50, 1, 4096):
        torch.cuda._sleep(4_000_000)  # The host runs ahead, as it does in any model.
        got, want = (run(x, weight, on_cpu)[1] for run in (compiled, function))
        torch.testing.assert_close(got, want, atol=0.05, rtol=0.02)
    assert "fused_linear" in code and "gdc_wait" in code and code.count(fences.FENCE) == 1
