"""`python -m tests.vllm.gated_attention`: the graphs on both sides of Qwen3.5's attention.

It needs a process without Triton's interpreter, whose kernels Dynamo does not trace. Once vLLM's
kernel has been rewritten, the graph runs without a GPU.
"""

from functools import partial
from types import SimpleNamespace as Has

import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.utils import Range
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention, Qwen3NextRMSNorm

from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm import VllmPass
from fusion_passes.vllm.rules.any_layout import in_any_layout
from tests.harness import DEVICE, indices, parameter, randn
from tests.patterns.spellings import rope_by_pairs

aten, fusion = torch.ops.aten, torch.ops.fusion
SIZE, TURNED, EPS = 32, 16, 0.1


def compiled(function, *inputs, tokens=(1, 64), passes=("all", "-rope_kv_cache")):
    """The results, and the backend. Hopper decides what pays."""
    torch.compiler.reset()
    backend = RecordingBackend()
    backend.pipeline = VllmPass(passes)
    backend.pipeline.card, backend.pipeline.strict, backend.pipeline.force = HOPPER, True, False
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 0 if x.is_floating_point() else x.dim() - 1)
    with pass_context(Range(*tokens)):
        return torch.compile(function, backend=backend, fullgraph=True)(*inputs), backend


def computes(backend):
    """The calls that are no views."""
    calls = [x.target for x in backend.after[0].graph.nodes if hasattr(x.target, "is_view")]
    return [x._opname for x in calls if not x.is_view and x is not aten.sym_size.int]


def attention(has_kernel):
    """Four heads of q with their gates, and two of k and v."""
    with set_current_vllm_config(VllmConfig()):
        rope = MRotaryEmbedding(SIZE, TURNED, 99, 1e4, True, torch.bfloat16, [3, 3, 2], True)
        norms = {name: Qwen3NextRMSNorm(SIZE, EPS) for name in ("q_norm", "k_norm")}
    for norm in norms.values():
        norm.weight, norm.forward = parameter(randn(SIZE)), norm.forward_native
    rope.cos_sin_cache, rope.forward = randn(99, TURNED), rope.forward_native
    return Has(
        use_fused_qk_norm_rope_gate=has_kernel, attn_output_gate=True, q_size=4 * SIZE,
        kv_size=2 * SIZE, num_heads=4, num_kv_heads=2, head_dim=SIZE, rotary_emb=rope, **norms,
    )  # fmt: skip


def by_the_book(layer, qkv, positions, dtype):
    both, k, _ = qkv.to(dtype).view(len(qkv), -1, SIZE).split([8, 2, 2], 1)
    rows = positions.expand(3, -1)[[0, 1, 2, 0, 1, 2, 0, 1] * 2].t()
    angles = layer.rotary_emb.cos_sin_cache.to(dtype).gather(0, rows)[:, None].chunk(2, -1)
    results = []
    for x, norm in ((both[:, 0::2], layer.q_norm), (k, layer.k_norm)):
        x = F.rms_norm(x, [SIZE], 1 + norm.weight.to(dtype), EPS)
        results.append(torch.cat((rope_by_pairs(x[..., :TURNED], *angles), x[..., TURNED:]), -1))
    return [x.flatten(1) for x in (*results, both[:, 1::2])]


def before_attention(has_kernel, positions):
    layer, qkv = attention(has_kernel), randn(3, 12 * SIZE)
    project = partial(Qwen3NextAttention._project_qkv_gate, layer)
    (q, k, _, gate), backend = compiled(lambda *x: project(*x), qkv, positions)
    assert backend.report.counts == {"qk_norm_rope": 1}, str(backend.report)
    assert sorted(computes(backend)) == ["copy_rows", "qk_norm_rope"], backend.after[0].code
    assert "triton" not in backend.after[0].code and gate.is_contiguous()
    books = (by_the_book(layer, qkv, positions, x) for x in (torch.bfloat16, torch.float64))
    for ours, unfused, exact in zip((q, k, gate), *books, strict=True):
        assert_accurate(ours, unfused, exact)


def after_attention():
    def gated(x, gate):
        return x.view(-1, 4 * SIZE) * torch.sigmoid(gate[..., -SIZE:].reshape(len(x), -1))

    x = randn(3, 4, SIZE)
    for gate in (randn(3, 4, 2 * SIZE), randn(3, 4, SIZE)):
        result, backend = compiled(gated, x, gate)
        assert computes(backend) == ["gated_activation"], backend.after[0].code
        assert_accurate(result, gated(x, gate), gated(x.double(), gate.double()))
    backend = compiled(gated, x, gate, tokens=(65, 4096))[1]
    assert not backend.report.counts and "saves no launch" in str(backend.report)
    result, backend = compiled(lambda x, y: (y.float().sigmoid() * x.float()).bfloat16(), x, gate)
    assert computes(backend) == ["gated_activation"] and result.dtype == torch.bfloat16
    for other in (
        lambda x, y: gated(x.sin(), y),
        lambda x, y: x * y[..., :1].sigmoid(),
        lambda x, y: x * x.sigmoid(),
        lambda x, y: x * y.sigmoid().to(torch.float8_e4m3fn).to(x.dtype),
    ):
        assert not compiled(other, x, gate)[1].report.counts


def marked_siblings_are_not_copied():
    weights, x = [parameter(randn(rows, 1024)) for rows in (4096, 64)], randn(3, 1024)
    for tokens, calls in (((1, 64), ["fused_linear"]), ((65, 4096), ["mm", "mm"])):
        results, backend = compiled(
            lambda x: [in_any_layout(F.linear(x, each)) for each in weights], x, tokens=tokens
        )
        assert computes(backend) == calls
        for result, each in zip(results, weights, strict=True):
            assert_accurate(result, F.linear(x, each), F.linear(x.double(), each.double()))


if __name__ == "__main__":
    if DEVICE == "cpu":  # With these, Dynamo puts a Triton kernel into its graph.
        driver.set_active(Has(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
        torch.utils._triton.has_triton = lambda *args, **kwargs: True
    with torch.no_grad(), torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        before_attention(True, indices([4, 0, 98]))
        before_attention(False, indices([[4, 0, 98], [1, 2, 3], [50, 7, 9]]))
        after_attention()
        marked_siblings_are_not_copied()
    print("all agree")
