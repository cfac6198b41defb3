"""Unpacking that is spelled out in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_same_results
from tests.harness import DEVICE, check, parameter, randn

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
quant_matmul = torch.ops.fusion.quant_matmul.default
K, GROUP = 128, 32


def integers(*shape, dtype=torch.int32):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype, device=DEVICE)


def scales(*shape):
    return (randn(*shape).abs() + 0.5) / 32


def shifts():
    return torch.arange(0, 32, 4, dtype=torch.int32, device=DEVICE)


def pairs(w):
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def grouped(values, s):
    return (values.view(len(s), s.shape[1], -1) * s[..., None]).flatten(1)


def symmetric(w, s):
    return grouped(pairs(w).to(s.dtype) - 8, s)


def signed(w, s):
    return torch.stack([(w << 4) >> 4, w >> 4], -1).flatten(1) * s


def repeated(w, s, z):
    values = (w.unsqueeze(-1) >> shifts()).bitwise_and(15).flatten(1)
    return s.repeat_interleave(GROUP, 1) * (values - z.repeat_interleave(GROUP, 1))


def listed_shifts(w, s, offsets):
    values = w[:, :, None] >> torch.tensor([0, 4, 8, 12, 16, 20, 24, 28], device=DEVICE) & 0xF
    values = values.reshape(-1, GROUP).to(s.dtype) - 8
    return (values * s.view(-1, 1) + offsets.view(-1, 1)).view(len(w), K)


def gptq(w, s, z):
    """Inputs first, and zero points that are packed too and stored one too low."""
    values = (w[:, None].expand(-1, 8, -1) >> shifts()[None, :, None]).to(torch.int8) & 15
    zeros = ((z[..., None] >> shifts()).to(torch.int8) & 15).flatten(1) + 1
    return (s[:, None] * (values.view(len(s), GROUP, -1) - zeros[:, None])).view(K, -1).t()


def in_bytes(n):
    return integers(n, K // 2, dtype=torch.uint8), scales(n, 4)


SPELLINGS = {
    symmetric: in_bytes,
    signed: lambda n: (integers(n, K // 2, dtype=torch.int8), scales(n, 1)),
    repeated: lambda n: (integers(n, K // 8), scales(n, 4), integers(n, 4, dtype=torch.uint8) % 16),
    listed_shifts: lambda n: (integers(n, K // 8), scales(n, 4), scales(n, 4)),
    gptq: lambda n: (integers(K // 8, n), scales(4, n), integers(4, n // 8)),
}


def mlp(unpack):
    def function(x, gain, gate, up, down, bias):
        h = F.rms_norm(x, (K,), gain, 1e-5)
        h = F.silu(F.linear(h, unpack(*gate))) * F.linear(h, unpack(*up))
        return x + F.linear(h, unpack(*down), bias)

    layers = [[*map(parameter, SPELLINGS[unpack](K))] for _ in range(3)]
    return function, (randn(3, K), parameter(randn(K)), *layers, randn(K))


@pytest.mark.parametrize("unpack", SPELLINGS)
def test_a_gated_mlp_is_two_ops(unpack):
    function, inputs = mlp(unpack)
    backend = check(function, *inputs, passes=["all"])
    assert backend.report.counts["quant_matmul"] == 2, str(backend.report)
    first, second = backend.calls(quant_matmul)
    assert first.kwargs["norm"] and first.kwargs["activation"] == "silu"
    assert second.kwargs["residual"] and second.args[3]
    assert first.kwargs["constant_weights"] and "shift" not in backend.after[0].code


def test_only_siblings_of_one_kind_share_a_launch():
    def function(x, q, k, v):
        weights = repeated(*q), repeated(*k), symmetric(*v)
        return [F.linear(x, weight) + 1 for weight in weights]

    layers = [[*map(parameter, each)] for each in (*map(SPELLINGS[repeated], (32, 8)), in_bytes(8))]
    layers[1][2] = layers[1][2].detach()  # The kernel before the graph may be writing it.
    backend = check(function, randn(2, 2, K), *layers, passes=["quant_matmul"])
    calls = {len(call.args[1]): call.kwargs for call in backend.calls(quant_matmul)}
    assert [calls[count].get("constant_weights", False) for count in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("unpack", "reason"),
    [
        (lambda w, s: grouped(pairs(w) - 8, s), "in torch.uint8 may wrap around"),
        (
            lambda w, s: grouped(torch.stack([w >> 4, w & 15], -1).flatten(1), s),
            "do not follow each other along the inputs",
        ),
        (lambda w, s: grouped(torch.cat([w & 15, w >> 4], 1), s), "do not follow each other"),
        (lambda w, s: grouped(torch.stack([w & 7, w >> 4], -1).flatten(1), s), "whole nibbles"),
        (lambda w, s: grouped(torch.stack([w & 15, w >> 3], -1).flatten(1), s), "whole nibbles"),
        (lambda w, s: (pairs(w).view(16, -1, 4) * s[:, None]).flatten(1), "not one for each row"),
        (lambda w, s: grouped(s.flatten()[pairs(w).long()], s), "through a table lookup"),
        (lambda w, s: grouped(pairs(w), s) - 1, "are not (values - zero points) * scales"),
        (lambda w, s: grouped(pairs(w), s.repeat(1, 4)), "not for groups of 16, 32, 64"),
        (lambda w, s: pairs(w).to(s.dtype), "not whole nibbles times a scale"),
        (lambda w, s: grouped(pairs(w >> w[0, 0] % 1), s), "shifts are not constants"),
    ],
)
def test_look_alikes_are_reported(unpack, reason):
    def function(x, w, s):
        return F.linear(x, unpack(w, s))

    backend = check(function, randn(3, K), *in_bytes(16), passes=["quant_matmul"])
    assert not backend.report.counts and len(backend.reasons) == 1
    assert reason in str(backend.report)


def test_where_it_is_off_it_is_left_to_the_other_passes():
    function, inputs = mlp(symmetric)
    backends = [RecordingBackend(x, False, "sm_80") for x in (["all"], ["all", "-quant_matmul"])]
    for backend in backends:
        torch.compiler.reset()
        check(function, *inputs, backend=backend)
    assert backends[0].after[0].code == backends[1].after[0].code
    assert "only known to be faster on Hopper" in str(backends[0].report)


def test_force_is_not_recommended_where_it_would_not_help():
    backend = RecordingBackend(["quant_matmul"], False, "sm_90")
    check(lambda x, *w: F.linear(x, symmetric(*w)), randn(65, K), *in_bytes(16), backend=backend)
    assert "of up to 64 tokens" in str(backend.report) and "force" not in str(backend.report)


def test_without_its_pass_the_number_of_tokens_gets_no_guard():
    backend, weights = RecordingBackend(["norm_quant"]), [*map(parameter, in_bytes(16))]
    compiled = torch.compile(
        lambda x, *w: F.linear(x, symmetric(*w)), backend=backend, dynamic=True
    )
    for tokens in (3, 70):
        compiled(randn(tokens, K), *weights)
    assert len(backend.after) == 1


def test_8_bit_weights_are_not_taken_for_4_by_their_scales():
    def function(x, w, s):
        return F.linear(x, w.to(x.dtype) * ((s >> 4).to(x.dtype) / 1024))

    backend = RecordingBackend(["quant_matmul"], False, "sm_90")
    weights = integers(16, K, dtype=torch.int8), integers(16, 1, dtype=torch.uint8)
    check(function, randn(1, K), *weights, backend=backend)
    assert backend.report.counts == {"quant_matmul": 1} and not backend.reasons


@pytest.mark.parametrize("rows", [1, 16])
def test_8_bit_weights_are_reported_for_their_zero_points(rows):
    backend = RecordingBackend(["quant_matmul"], False, "sm_90")
    w, z = (integers(*size, dtype=torch.int8) for size in ((16, K), (rows, 1)))
    inputs = randn(1, K), w, z, scales(rows, 1)
    check(lambda x, w, z, s: F.linear(x, (w.to(s.dtype) - z) * s), *inputs, backend=backend)
    ((_, reason),) = backend.reasons
    assert reason.startswith("the weights are bytes with zero points")


def test_an_activation_and_a_constant_factor_join_the_op():
    def function(x, *w):
        return F.gelu(F.linear(x, gptq(*w))) * 0.5

    backend = check(function, randn(3, K), *SPELLINGS[gptq](16), passes=["quant_matmul"])
    (call,) = backend.calls(quant_matmul)
    assert call.kwargs["activation"] == "gelu" and call.kwargs["out_scale"] == 0.5


@pytest.mark.parametrize(
    ("tokens", "card", "reason"),
    [(65, "sm_90", "of up to 64 tokens"), (1, "gfx942", "need an NVIDIA card from sm_80")],
)
def test_force_has_its_limits(tokens, card, reason):
    backend = RecordingBackend(["quant_matmul"], card=card)
    check(
        lambda x, *w: F.linear(x, symmetric(*w)), randn(tokens, K), *in_bytes(16), backend=backend
    )
    assert not backend.report.counts and reason in str(backend.report)


def test_through_inductor_with_a_mutated_result_and_mutated_zero_points():
    def function(x, first, second):
        q, k = (F.linear(x[:, ::2], gptq(*each)) for each in (first, second))
        first[2].add_(1)
        return q.mul_(2), k

    backend = fusion_passes.backend(["quant_matmul"], force=True)
    layers = [[*map(parameter, SPELLINGS[gptq](16))] for _ in range(2)]
    assert_same_results(function, randn(5, 2 * K), *layers, backend=backend, dynamic=True)
    assert backend.report.counts == {"quant_matmul": 1}, str(backend.report)
