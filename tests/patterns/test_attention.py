import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusion_kernels.attention.dense import Attention
from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.compile.dry_run import DryRunBackend
from fusion_passes.pipeline import Pipeline
from fusion_passes.testing import RecordingBackend
from fusion_patterns.graph.nodes import aten, shape
from tests.harness import check, randn
from tests.kernels.attention_cases import additive, causal_mask

ATTENTION, RANGES = torch.ops.fusion.attention.default, torch.ops.fusion.mask_ranges.default


def inputs(length=3, keys=12, dim=16, dtype=torch.bfloat16, batch=2, kv_heads=2):
    k, v = randn(2, batch, kv_heads, keys, dim, dtype=dtype).unbind()
    mask = causal_mask(length, keys, keys - 2, (0, 3)[:batch])
    return randn(batch, 4, length, dim, dtype=dtype, scale=2), k.clone(), v.clone(), mask


def repeat_kv(x, heads=4):
    batch, own, keys, dim = x.shape
    return (
        x[:, :, None].expand(batch, own, heads // own, keys, dim).reshape(batch, heads, keys, dim)
    )


def sdpa(q, k, v, mask=None, repeat=repeat_kv, **options):
    out = F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask, **options)
    return out.transpose(1, 2).contiguous()


def eager(q, k, v, mask=None, scores=lambda x: x * 0.3, weights=lambda x: x):
    x = scores(q @ repeat_kv(k).mT)
    x = x if mask is None else x + mask
    x = weights(x.softmax(-1, torch.promote_types(x.dtype, torch.float32)).to(q.dtype))
    return (x @ repeat_kv(v)).transpose(1, 2).contiguous()


def with_sinks(q, k, v, mask, sinks, first=False):
    x, sinks = q @ repeat_kv(k).mT / 4 + mask, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)
    x = torch.cat((sinks, x) if first else (x, sinks), -1)
    x = (x - x.max(-1, keepdim=True).values).softmax(-1)
    return (x[..., 1:] if first else x[..., :-1]) @ repeat_kv(v)


def fused(function, *arguments, kv_heads=2, **options):
    backend = check(function, *arguments, passes=["attention"], **options)
    assert backend.report.counts == {"attention": 1}, str(backend.report)
    (node,) = backend.calls(ATTENTION)
    call = Attention.bind(*node.args, **node.kwargs)
    assert shape(call.k)[1] == kv_heads and not backend.calls(aten.bmm.default)
    return call, backend


def refused(function, *arguments, reason, **options):
    backend = check(function, *arguments, passes=["attention"], **options)
    assert not backend.report.counts
    assert str(backend.before[0].graph) == str(backend.after[0].graph)
    assert [reason in found for _, found in backend.reasons] == [True] * bool(reason), (
        backend.reasons
    )


REPEATS = {
    "expand": repeat_kv,
    "interleave": lambda x: x.repeat_interleave(2, 1),
    "before the transpose": lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2),
}


@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize("length", [1, 3])
def test_sdpa_reads_the_cache_and_the_mask_in_place(repeat, length):
    call, backend = fused(lambda *x: sdpa(*x, repeat=REPEATS[repeat]), *inputs(length))
    assert {call.k.op, call.v.op, call.mask.op} == {"placeholder"}
    assert not backend.calls(aten.clone.default)


@pytest.mark.parametrize(
    "kernel",
    [
        SDPBackend.MATH,
        pytest.param(SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.gpu),
        pytest.param(SDPBackend.EFFICIENT_ATTENTION, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("kind", ["boolean", "additive", "causal", "none"])
def test_each_of_pytorchs_kernels(kernel, kind):
    def function(q, k, v, mask=None):
        with sdpa_kernel(SDPBackend.MATH if q.dtype == torch.float64 else kernel):
            return sdpa(q, k, v, mask, is_causal=kind == "causal")

    *qkv, mask = inputs(dim=64, keys=13)
    call, _ = fused(
        function, *qkv, *{"boolean": [mask], "additive": [additive(mask)]}.get(kind, [])
    )
    assert kind != "boolean" or kernel == SDPBackend.MATH or call.mask.op == "placeholder"


def test_sdpa_options():
    q, k, v, mask = inputs(12)
    call, _ = fused(lambda *x: sdpa(*x, is_causal=True, scale=0.5), q, k, v)
    assert (call.causal, call.scale, call.mask) == (True, 0.5, None)
    fused(lambda *x: sdpa(*x, repeat=lambda y: y, enable_gqa=True), q, k, v)
    fused(sdpa, q, k, v, mask[0, 0])
    fused(sdpa, q, k, v, randn(1, 4, 12, 12))


def test_a_factor_that_inductor_moves_out_of_the_softmax():
    q, k, v = (x[0] for x in inputs(kv_heads=4)[:3])
    call, _ = fused(lambda q, k, v: (q.bmm(k.mT) * 0.25).softmax(-1).bmm(v), q, k, v, kv_heads=4)
    assert call.scale == 0.25


def test_one_head_of_keys():
    fused(sdpa, *inputs(kv_heads=1), kv_heads=1)
    q, k, v, _ = inputs(kv_heads=1)
    fused(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q / 4, k, v, kv_heads=1)


@pytest.mark.parametrize("repeat", [lambda x: x.repeat(1, 2, 1, 1), lambda x: x[:, [0, 1, 1, 0]]])
def test_heads_in_another_order_are_not_taken_for_groups(repeat):
    fused(lambda *x: sdpa(*x, repeat=repeat), *inputs(), kv_heads=4)


def test_keys_repeated_and_values_not():
    q, k, _, mask = inputs()
    v = randn(2, 4, 12, 16)
    fused(lambda q, k, v, m: sdpa(q, repeat_kv(k), v, m, lambda x: x), q, k, v, mask, kv_heads=4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("length", [1, 3])
def test_eager(dtype, length):
    *qkv, mask = inputs(length, dtype=dtype)
    call, backend = fused(eager, *qkv, additive(mask, dtype))
    assert (
        call.scale == 0.3 and call.v.op == "placeholder" and not backend.calls(aten.clone.default)
    )


@pytest.mark.parametrize("masked", [False, True])
def test_softcap(masked):
    *qkv, mask = inputs()
    function = lambda *x: eager(*x, scores=lambda s: torch.tanh(s * 0.5 / 4) * 4)  # noqa: E731
    call, _ = fused(function, *qkv, *[additive(mask)] * masked)
    assert (call.scale, call.softcap) == (0.5, 4)


@pytest.mark.parametrize("fill", [-math.inf, -1e9, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("spelling", ["masked_fill", "where"])
def test_filled_scores(fill, spelling):
    def function(q, k, v, mask):
        if spelling == "where":
            return eager(q, k, v, scores=lambda x: torch.where(mask, x / 4, fill))
        return eager(q, k, v, scores=lambda x: (x / 4).masked_fill(~mask, fill))

    *qkv, mask = inputs()
    mask[0, 0, 0] = fill == -math.inf  # A finite fill spreads a fully masked row evenly.
    fused(function, *qkv, mask)


def test_a_scaled_query_and_heads_in_the_batch():
    def function(q, k, v, bias):
        q, k, v = (x.flatten(0, 1) for x in (q * 0.25, repeat_kv(k), repeat_kv(v)))
        x = (torch.bmm(q, k.transpose(1, 2)).view(2, 4, 3, 12) + bias).view(8, 3, 12)
        return torch.bmm(x.softmax(-1), v)

    *qkv, mask = inputs()
    assert fused(function, *qkv, additive(mask))[0].scale == 0.25
    flat = [x.flatten(0, 1) for x in inputs(kv_heads=4)[:3]]
    fused(lambda q, k, v, b: (b + q @ k.mT / 4).softmax(-1) @ v, *flat, randn(8, 1, 12), kv_heads=8)


@pytest.mark.parametrize("first", [False, True])
def test_sinks(first):
    *qkv, mask = inputs()
    call, _ = fused(lambda *x: with_sinks(*x, first), *qkv, additive(mask), randn(4) + 2)
    assert call.sinks.op == "placeholder"


class Scaled(torch.nn.Module):
    scale, cap = 0.3, 5.0

    def forward(self, *x):
        return eager(*x, scores=lambda s: torch.tanh(s * self.scale / self.cap) * self.cap)


@pytest.mark.parametrize("spelling", ["sdpa", "eager", "sinks"])
def test_dynamic_shapes(spelling):
    *qkv, mask = inputs(batch=2, length=5, keys=13, dim=32)
    rest = {"sdpa": [mask], "eager": [additive(mask)], "sinks": [additive(mask), randn(4)]}
    function = {"sdpa": sdpa, "eager": Scaled(), "sinks": with_sinks}[spelling]
    fused(function, *qkv, *rest[spelling], dynamic=True)


def as_a_sum(a, b):
    return (a.unsqueeze(-1) * b.unsqueeze(1)).sum(2)


def padded(a, b):
    whole = torch.bmm(F.pad(a, (0, 4, 0, 7, 0, 0)), F.pad(b, (0, 4, 0, 4, 0, 0)))
    return whole[:, :-7][:, :, :-4]


@pytest.mark.parametrize("bmm", [as_a_sum, padded])
def test_what_inductor_makes_of_the_products(bmm):
    def product(a, b):
        return bmm(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, (2, 4))

    def function(q, k, v, mask):
        return product((product(q, repeat_kv(k).mT) / 4 + mask).softmax(-1), repeat_kv(v))

    *qkv, mask = inputs(1)
    fused(function, *qkv, additive(mask))


def test_layers_share_one_scan_of_each_mask():
    def function(q, k, v, mask, other):
        for each in (mask, other, mask):
            q = sdpa(q, k, v, each).transpose(1, 2)
        return q

    *qkv, mask = inputs()
    backend = check(
        function, *qkv, mask, causal_mask(3, 12, 9, window=4)[0, 0], passes=["attention"]
    )
    assert len(backend.calls(ATTENTION)) == 3 and len(backend.calls(RANGES)) == 2


def test_a_graph_that_returns_the_weights_stays():
    def function(q, k, v, mask):
        weights = (q @ repeat_kv(k).mT + mask).softmax(-1)
        return weights @ repeat_kv(v), weights

    *qkv, mask = inputs()
    refused(function, *qkv, additive(mask), reason="returns the attention weights")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scores": lambda x: x.relu()}, "aten.relu acts on the scores"),
        ({"scores": lambda x: (x.half() / 4).to(x.dtype)}, "rounded to a dtype of their own"),
        ({"scores": lambda x: x + (torch.arange(12, device=x.device) > 5)}, "torch.bool is added"),
        ({"scores": lambda x: x.masked_fill(x < x.amax(-1, True), -math.inf)}, "from the scores"),
        ({"scores": lambda x: x.masked_fill(x < 0, -1.0)}, "does not hide their keys"),
        ({"weights": lambda x: x * x}, ""),
    ],
)
def test_look_alikes_stay(options, reason):
    refused(lambda *x: eager(*x, **options), *inputs()[:3], reason=reason)


def test_a_softmax_over_queries_or_after_a_scaled_mask_stays():
    q, k, v, _ = inputs(12, kv_heads=4)
    refused(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, q, k, v, reason="")
    function = lambda q, k, v, b: ((q @ k.mT + b) / 4).softmax(-1) @ v  # noqa: E731
    refused(function, q, k, v, randn(12, 12), reason="scaled after they are masked")


def test_a_bias_inside_the_product():
    def function(q, k, v, bias, beta=0.5):
        return (bias.baddbmm(q, k.mT, beta=beta, alpha=0.125) * 2).softmax(-1) @ v

    flat = [x.flatten(0, 1) for x in inputs(kv_heads=4)[:3]]
    assert fused(function, *flat, randn(8, 1, 12), kv_heads=8)[0].scale == 0.25
    unread = torch.full_like(randn(8, 3, 12), math.nan)
    assert fused(lambda *x: function(*x, beta=0), *flat, unread, kv_heads=8)[0].mask is None


BIASED = {
    "add": lambda q, k, bias, mask: q @ k.mT / 4 + bias + mask,
    "fill": lambda q, k, bias, mask: (q @ k.mT / 4 + bias).where(mask, -math.inf),
    "fill first": lambda q, k, bias, mask: (q @ k.mT / 4).where(mask, -3e38) + bias,
    "baddbmm": lambda q, k, bias, mask: (
        bias.flatten(0, 1)
        .baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
        .unflatten(0, (2, 4))
        .where(mask, -math.inf)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", BIASED)
def test_layers_share_the_sum_of_a_bias_and_a_mask(spelling):
    def function(q, k, v, bias, mask):
        mask = additive(mask) if spelling == "add" else mask
        for _ in range(2):
            q = BIASED[spelling](q, k, bias, mask).softmax(-1) @ v
        return q

    *qkv, mask = inputs(kv_heads=4)
    backend = check(function, *qkv, randn(2, 4, 1, 12), mask, passes=["attention"])
    assert len(backend.calls(ATTENTION)) == 2, str(backend.report)
    assert len(backend.calls(RANGES)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (lambda s, seen, real, _: s.masked_fill(~seen, -3e38).masked_fill(~real, -3e38), ""),
        (lambda s, seen, real, _: s.where(seen, -math.inf).where(real, -3e38), ""),
        (lambda s, seen, real, _: s.where(seen, -3e38) + ~real * -2e38, ""),
        (lambda s, seen, _, distance: (s + -distance.log1p()).where(seen, -math.inf), ""),
        (lambda s, seen, real, _: s.where(seen, -1e9).where(real, -1e9), "too small to outweigh"),
    ],
    ids=["two fills", "a later fill wins", "fill and add", "hidden NaN", "small fills"],
)
def test_masks_act_in_their_order_also_on_rows_of_padding(scores, reason):
    def function(q, k, v, places):
        distance = (places[:, None] - places).to(q.dtype)
        return scores(q @ k.mT, distance >= 0, places >= 4, distance).softmax(-1) @ v

    *qkv, mask = inputs(12, dtype=torch.float32, kv_heads=4)
    places = torch.arange(12, device=mask.device)
    backend = check(function, *qkv, places, passes=["attention"])
    assert bool(backend.report.counts) != bool(reason) and reason in str(backend.report)


@pytest.mark.parametrize(("values", "dynamic"), [((12, 16), True), ((2, 4, 12, 16), None)])
def test_a_temperature_that_keeps_changing_stays_compiled(values, dynamic):
    def function(scores, temperature, v):
        return (scores / temperature).softmax(-1) @ v

    backend, scores, v = DryRunBackend(Pipeline(force=True)), randn(2, 4, 3, 12), randn(*values)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for step in range(6):
            assert torch.equal(compiled(scores, 0.5 + step, v), function(scores, 0.5 + step, v))


def test_heads_that_are_too_wide_stay():
    *qkv, mask = inputs(dim=528)
    refused(eager, *qkv, additive(mask), reason="head size 528")


@pytest.mark.parametrize(
    ("card", "case", "reason"),
    [
        (HOPPER, "decode", None),
        (HOPPER, "masked prefill", None),
        (HOPPER, "repeated prefill", None),
        (HOPPER, "plain prefill", "no mask"),
        (HOPPER, "biased prefill", "a bias"),
        (HOPPER, "transposed keys", "side by side"),
        (HOPPER, "float32", "in 16 bits"),
        (Card("sm_80"), "decode", "on Hopper"),
    ],
)
def test_by_default_only_what_pays_is_fused(card, case, reason):
    dtype = torch.float32 if case == "float32" else torch.bfloat16
    *qkv, mask = inputs(
        1 if case == "decode" else 66, 68, 64, dtype, 1, 4 if "plain" in case else 2
    )
    if case == "transposed keys":
        qkv[1] = qkv[1].mT.contiguous().mT
    masks = {"repeated prefill": [], "plain prefill": [], "biased prefill": [additive(mask)]}
    backend = RecordingBackend(["attention"], force=False, card=card)
    check(sdpa, *qkv, *masks.get(case, [mask]), backend=backend)
    assert len(backend.calls(ATTENTION)) == (reason is None)
    assert [reason in found for _, found in backend.reasons] == [True] * (reason is not None)
