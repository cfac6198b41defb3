import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.testing import RecordingBackend
from fusion_patterns.rules.activation_quant import LoneQuantisePattern
from tests.harness import DEVICE, randn
from tests.kernels.quant_cases import scalar
from tests.patterns.quant_spellings import (
    QUANTISERS,
    check,
    int8_per_token,
    per_group,
    per_token,
    to_fp8,
)

ops = torch.ops.fusion
PRODUCERS = ["norm_quant", "activation_quant"]


def norm(x, weight):
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)


def gate(x, up):
    return (F.silu(x.float()) * up).to(x.dtype)


@pytest.mark.parametrize("quantise", QUANTISERS)
def test_each_spelling_after_a_norm_and_a_gate(quantise):
    def function(x, up, weight):
        return quantise(norm(x, weight)), quantise(gate(x, up))

    backend = check(function, *randn(2, 2, 3, 256), randn(256), passes=PRODUCERS, error=1e-6)
    assert backend.report.counts == {"norm_quant": 1, "activation_quant": 1}, backend.reasons
    assert not any(
        name in backend.after[0].code for name in ("aten.amax", "aten.max", "aten.clone")
    )


@pytest.mark.parametrize("quantise", [per_token, per_group])
def test_dynamic_tokens_a_residual_and_a_ragged_group(quantise):
    def function(x, residual, weight):
        total = x + residual
        return quantise(norm(total, weight)), total

    backend, weight = RecordingBackend(["all"]), randn(200, dtype=torch.float32)
    for tokens in (2, 7, 129):
        x, residual = randn(2, tokens, 200, dtype=torch.float32).clone().unbind()
        x, residual = x.clone(), residual.clone()
        check(function, x, residual, weight, backend=backend, dynamic=True, error=1e-6)
    assert backend.report.counts == {"add_rms_norm": 1, "norm_quant": 1}, backend.reasons


@pytest.mark.parametrize(
    "quantise",
    [
        lambda x, scale: to_fp8(x / scale),
        lambda x, scale: to_fp8(x.float() / 0.02),
        lambda x, scale: to_fp8(x / scale * 0.7),
        lambda x, scale: to_fp8(x.float() * (1 / scale)),
        lambda x, scale: to_fp8(x * (scale * 1e4)),
        lambda x, scale: (x / scale).round().clamp(-128, 127).to(torch.int8),
    ],
)
def test_static_scales(quantise):
    # In float32, because torch 2.11 drops a rounding to bfloat16 that a cast back follows.
    inputs = randn(3, 64).float(), randn(64), scalar(0.01)
    backend = check(lambda x, w, scale: quantise(norm(x, w), scale), *inputs, passes=PRODUCERS)
    assert backend.report.counts == {"norm_quant": 1}


def test_a_bound_in_a_tensor_and_equal_quantisers_of_one_norm():
    def quantise(x, bound):
        scale = x.abs().amax(-1, keepdim=True).float().clamp(max=bound) / 448
        return to_fp8(x / scale), scale

    def function(x, weight, bound):
        x = norm(x, weight)
        return quantise(x, bound), quantise(x.flatten(0, 1), bound)

    backend = check(function, randn(2, 3, 64), randn(64), scalar(1.5), error=1e-6)
    assert backend.report.counts == {"norm_quant": 1}


def by_column(x):
    return to_fp8(x / (x.abs().amax(-1).float() / 448))


def with_zero_point(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x / scale).round() + 3).clamp(-128, 127).to(torch.int8)


@pytest.mark.parametrize(
    ("quantise", "reason"),
    [
        (lambda x: (per_token(x), x), "a graph output also reads the norm's result"),
        (lambda x: (per_token(x), int8_per_token(x)), "quantised in more than one way"),
        (lambda x: (per_token(x), per_token(x.t())), "quantised in more than one way"),
        (lambda x: per_token(x.view(-1, 8)), "in rows of 8, which are not its own"),
        (with_zero_point, "has a zero point"),
        (lambda x: (x / x.abs().max()).round().clamp(-8, 7).to(torch.int8), "from -8 to 7"),
        (lambda x: (x / x.abs().amax(-1, True) * 9).to(torch.int8), "truncates"),
        (lambda x: (x / x.abs().amax(-1, True)).to(torch.int8), "truncates"),
        (lambda x: (x / x.abs().amax(-1, True)).to(torch.float8_e5m2), "float8_e5m2"),
        (lambda x: (x / x.abs().amax(-1, True)).clamp(-0.5, 0.5).to(to_fp8(x).dtype), "clamped"),
        (by_column, "neither one value nor the largest magnitude"),
        (
            lambda x: to_fp8(x / x.flip(0).abs().amax(-1, True)),
            "neither one value nor the largest magnitude",
        ),
        (lambda x: to_fp8(x / x.amax(-1, True)), "neither one value nor"),
    ],
)
def test_look_alikes_are_left_alone(quantise, reason):
    backend = check(lambda x, w: quantise(norm(x, w)), randn(16, 16), randn(16), passes=PRODUCERS)
    assert backend.after[0].code == backend.before[0].code
    assert reason in str(backend.report)


def test_a_card_without_fp8_gets_int8_only_even_by_force():
    def function(x, weight):
        return per_token(norm(x, weight)), int8_per_token(gate(x, x.flip(0)))

    backend = check(
        function, randn(3, 64), randn(64), backend=RecordingBackend(PRODUCERS, card=Card("sm_80"))
    )
    assert backend.report.counts == {"activation_quant": 1}
    assert backend.reasons == {("norm_quant", "sm_80 has no FP8")}


@pytest.mark.parametrize(("tokens", "fused"), [(8, 0), (600, 1)])
def test_alone_it_pays_for_many_tokens_only(tokens, fused):
    backend = RecordingBackend(force=False, card=HOPPER)
    torch.compile(lambda x: per_token(gate(x, x + 1)), backend=backend)(randn(tokens, 16))
    assert backend.report.counts["activation_quant"] == fused
    assert fused or "may cost more than it saves" in str(backend.report)


@pytest.mark.parametrize(
    ("quantise", "fused"),
    [
        (lambda x, scale: to_fp8(x / scale), 1),
        (lambda x, scale: per_group(x), 1),
        (lambda x, scale: per_group(x, 128), 0),
        (lambda x, scale: per_token(x), 0),
    ],
)
def test_attentions_epilogue(quantise, fused):
    def function(q, k, v, mask, scale):
        out = F.scaled_dot_product_attention(q, k, v, mask)
        return quantise(out.transpose(1, 2).reshape(2, 3, 256), scale)

    q, (k, v) = randn(2, 4, 3, 64).float(), randn(2, 2, 4, 20, 64).float()
    backend = check(function, q, k, v, randn(1, 1, 3, 20) < 1, scalar(0.01), error=1e-5)
    assert len(backend.calls(ops.attention_quant.default)) == fused
    assert backend.report.counts == {"attention": 1} | ({"activation_quant": 1} if fused else {})
    assert len(backend.calls(ops.mask_ranges.default)) == 1


@pytest.mark.parametrize(("before", "count"), [(lambda x: x, 1), (torch.sin, 0)])
def test_a_lone_quantiser_is_fused_unless_inductor_can_join_it_to_its_producer(before, count):
    rule = LoneQuantisePattern()
    (x,) = rule.get_inputs()
    backend = check(lambda x: rule.pattern(before(x)), x.to(DEVICE), passes=[LoneQuantisePattern])
    assert len(backend.calls(ops.quantize.default)) == count
