"""What only a real GPU can show: overlapping launches and CUDA graphs."""

import pytest
import torch

import fusion_kernels
from fusion_kernels.linear.config import LinearConfig
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_passes.timing import capture
from tests.harness import indices, randn
from tests.kernels.helpers import launch

pytestmark = pytest.mark.gpu
ops = torch.ops.fusion


@pytest.fixture(autouse=True)
def restore_pdl():
    before = fusion_kernels.set_pdl(True)
    yield
    fusion_kernels.set_pdl(before)


def decoder(tokens, layers=3):
    """Every op in a chain, at Qwen3-0.6B's sizes. The buffers are reused from layer to layer."""
    sizes = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)]
    weights = [[randn(n, k, scale=k**-0.5) for n, k in sizes] for _ in range(layers)]
    gain, (cos, sin), slots = randn(1024), randn(2, tokens, 64), indices(range(tokens))
    k_cache, v_cache = torch.zeros_like(randn(2, 1, 8, tokens, 128))

    def linear(x, weight, **options):
        return ops.fused_linear(x, [weight], [], constant_weights=True, **options)

    def run(x):
        total = x
        for qkv, out, gate_up, down in weights:
            x, total = linear(x, qkv, x_residual=total, norm=True, norm_weight=gain)
            q, k, v = x.unflatten(1, (32, 128)).split((16, 8, 8), 1)
            q, _ = ops.rope_kv_cache(q, k, v, cos, sin, k_cache, v_cache, slots, norm="head")
            (x,) = linear(q.flatten(1), out)
            x, total = linear(x, gate_up, x_residual=total, norm=True, activation="silu")
            (x,) = linear(x, down)
            x, total = ops.add_rms_norm(ops.gated_activation(x, x), total, gain)
        return torch.cat((x, total, k_cache[0].transpose(0, 1).flatten(1)))

    return run


@pytest.mark.parametrize("tokens", [1, 8, 32, 64])
def test_pdl_on_and_off_give_the_same_bits_over_1000_replays(tokens):
    run, x = decoder(tokens), randn(tokens, 1024)
    graphs, results = [], []
    for pdl in (True, False):
        fusion_kernels.set_pdl(pdl)
        run(x)
        graphs.append(capture(lambda: results.append(run(x))))
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        x.normal_()  # A stale read would show last replay's values.
        for graph in graphs:
            graph.replay()
        differences += (results[0] != results[1]).sum()
    assert results[0].isfinite().all() and differences == 0


@pytest.mark.parametrize(
    ("tokens", "config"),
    [(1, LinearConfig("gemv", 4, 1024)), (8, LinearConfig("gemm", 16, 128, 4, 4, prefetch=1024))],
)
def test_a_slow_producer_is_waited_for_even_when_it_makes_the_weight(tokens, config):
    for _ in range(20):
        slow = ops.gated_activation(randn(8192, 8192))
        x, weight = slow[-tokens:], slow[-80:-16]
        (raced,) = launch(FusedLinear, config, x, [weight], [])
        torch.cuda.synchronize()
        assert torch.equal(raced, launch(FusedLinear, config, x, [weight], [])[0])


def test_capture_at_token_counts_that_were_never_warmed_up(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    weight, gain = randn(208, 136), randn(136)  # Sizes that no other test has compiled.

    def run(x):
        (y,) = ops.fused_linear(x, [weight], [], norm=True, norm_weight=gain, activation="silu")
        return ops.add_rms_norm(y, y)[0]

    run(randn(8, 136))
    for tokens in (1, 17):
        x, results = randn(tokens, 136), []
        capture(lambda x=x, results=results: results.append(run(x))).replay()
        assert torch.equal(results[0], run(x))
