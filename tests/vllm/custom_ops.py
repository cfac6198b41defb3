"""`python -m tests.vllm.custom_ops`: rewrite graphs of vLLM's `_C` ops, which need no GPU to trace.

On a GPU each result is compared with the op's own; elsewhere with its definition in PyTorch.
"""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform

from fusion_passes.testing import RecordingBackend
from fusion_patterns.graph.layout import storage_owner
from tests.harness import DEVICE, POINTWISE, indices, randn
from tests.patterns.spellings import norm, rope_by_pairs, rope_interleaved_by_pairs


def check(function, expected, counts, *inputs):
    backend = RecordingBackend(POINTWISE)
    result = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert backend.report.counts == counts, str(backend.report)
    assert "_C" not in backend.after[0].code and "scatter" not in backend.after[0].code
    truth = function(*inputs) if DEVICE == "cuda" else expected(*inputs)
    torch.testing.assert_close(result, truth, atol=1e-4, rtol=1e-4)
    torch.compiler.reset()


def gates():
    def swiglu(g, u, limit, alpha, beta):
        g = g.clamp(max=limit)
        return g * torch.sigmoid(alpha * g) * (u.clamp(-limit, limit) + beta)

    for name, extra, expected in [
        ("silu_and_mul", (), lambda x: F.silu(x[:, :16]) * x[:, 16:]),
        ("mul_and_silu", (), lambda x: x[:, :16] * F.silu(x[:, 16:])),
        ("gelu_and_mul", (), lambda x: F.gelu(x[:, :16]) * x[:, 16:]),
        ("gelu_tanh_and_mul", (), lambda x: F.gelu(x[:, :16], approximate="tanh") * x[:, 16:]),
        ("silu_and_mul_with_clamp", (1.0, 1.5, 0.5), lambda x: swiglu(*x.chunk(2, 1), 1, 1.5, 0.5)),
        ("swigluoai_and_mul", (), lambda x: swiglu(x[:, ::2], x[:, 1::2], 7, 1.702, 1)),
    ]:

        def function(x, op=getattr(torch.ops._C, name), extra=extra):  # noqa: B008
            op(out := x.new_empty(3, 16), x, *extra)
            return out

        check(
            function, expected, {"gated_activation": 1}, randn(3, 32, dtype=torch.float32, scale=4)
        )


def add_norm():
    def function(x, residual, weight):
        torch.ops._C.fused_add_rms_norm(x := x * 2, residual := residual * 2, weight, 0.1)
        return x, residual

    def expected(x, residual, weight):
        return norm(total := 2 * (x + residual), weight, 0.1), total

    inputs = *randn(2, 3, 16, dtype=torch.float32), randn(16).float()
    check(function, expected, {"add_rms_norm": 1}, *inputs)


def rotation_of_a_packed_projection():
    for op, is_neox, turn in (
        (torch.ops._C.rotary_embedding, True, rope_by_pairs),
        (torch.ops._C.rotary_embedding, False, rope_interleaved_by_pairs),
        (torch.ops.vllm.flashinfer_rotary_embedding, True, rope_by_pairs),
    ):
        if DEVICE == "cuda" and "flashinfer" in str(op) and not find_spec("flashinfer"):
            continue

        def function(qkv, positions, table, op=op, is_neox=is_neox):
            q, k, v = (qkv * 2).split([32, 16, 16], -1)
            op(positions, q, k, 16, table, is_neox)
            return [x.view(3, -1, 16) + 1 for x in (q, k, v)]

        def expected(qkv, positions, table, turn=turn):
            q, k, v = (qkv * 2).view(3, 4, 16).split([2, 1, 1], 1)
            angles = table[positions, None].chunk(2, -1)
            return [x + 1 for x in (turn(q, *angles), turn(k, *angles), v)]

        inputs = randn(3, 64).float(), indices([4, 0, 2]), randn(5, 16).float()
        check(function, expected, {"qk_norm_rope": 1}, *inputs)


def rotation_by_a_float32_table():
    """vLLM converts the table to q's dtype in every layer. The op must get the stored one."""
    with set_current_vllm_config(VllmConfig()):
        layer = RotaryEmbedding(16, 16, 99, 1e4, True, torch.float32).to(DEVICE)
    backend, inputs = RecordingBackend(POINTWISE), (indices([4, 0, 98]), randn(3, 32), randn(3, 16))
    result = torch.compile(layer.forward_native, backend=backend, fullgraph=True)(*inputs)
    (call,) = backend.calls(torch.ops.fusion.qk_norm_rope.default)
    assert {storage_owner(table).op for table in call.args[2:4]} == {"placeholder"}
    assert call.kwargs["check_indices"]
    angles = layer.cos_sin_cache[inputs[0], None].chunk(2, -1)
    truth = [rope_by_pairs(x.view(3, -1, 16), *angles).flatten(1).to(x) for x in inputs[1:]]
    torch.testing.assert_close(list(result), truth)


def rotation_beside_a_latent():
    def function(q, down, weight, positions, table):
        q, (latent, k) = (q * 2).view(-1, 2, 24), (down * 2).split([32, 8], -1)
        latent, turned, k = norm(latent, weight), q[..., 16:], k.unsqueeze(1)
        torch.ops._C.rotary_embedding(positions, turned, k, 8, table, False)
        q[..., 16:] = turned
        return [x + 1 for x in (q, latent, k)]

    def expected(q, down, weight, positions, table):
        q, down, angles = (q * 2).view(3, 2, 24), down * 2, table[positions, None].chunk(2, -1)
        q = torch.cat((q[..., :16], rope_interleaved_by_pairs(q[..., 16:], *angles)), -1)
        k = rope_interleaved_by_pairs(down[:, None, 32:], *angles)
        return [x + 1 for x in (q, norm(down[:, :32], weight), k)]

    inputs = [x.float() for x in (randn(3, 48), randn(3, 40), randn(32), randn(5, 8))]
    check(function, expected, {"mla": 1}, *inputs[:3], indices([4, 0, 2]), inputs[3])


if __name__ == "__main__":
    current_platform.import_kernels()
    with torch.no_grad(), torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        gates()
        add_norm()
        rotation_of_a_packed_projection()
        rotation_by_a_float32_table()
        rotation_beside_a_latent()
        if find_spec("flashinfer"):  # Without it vLLM does not define the op.
            from tests.vllm import all_reduce

            all_reduce.the_linears_fuse(into_new=False)
            all_reduce.the_linears_fuse(into_new=True)
    print("all agree")
