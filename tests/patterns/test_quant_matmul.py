import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import relative_error
from tests.harness import parameter, randn
from tests.kernels.quant_cases import quantised_weight, scalar
from tests.patterns.quant_spellings import (
    check,
    dequantised_linear,
    fp8_linear,
    int8_linear,
    int8_per_token,
    per_token,
    scaled_afterwards,
    to_fp8,
)

quant_matmul = torch.ops.fusion.quant_matmul.default
LINEARS = [
    (fp8_linear, FP8),
    (int8_linear, torch.int8),
    (dequantised_linear, FP8),
    (scaled_afterwards, torch.int8),
]
each_linear = pytest.mark.parametrize(("linear", "dtype"), LINEARS)
TOKENS = 24  # On a GPU, _int_mm takes no fewer than 17.


def layer(n, k, dtype=FP8, block=(1, 0)):
    return *quantised_weight(n, k, dtype, block), randn(n)


def norm(x, weight):
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)


@each_linear
def test_siblings_share_a_norm_a_quantiser_and_a_launch(linear, dtype):
    def function(x, gain, layers):
        x = norm(x, gain)
        return [linear(x, *each) + 1 for each in layers]

    layers = [[*map(parameter, layer(n, 64, dtype))] for n in (32, 16, 16)]
    backend = check(function, randn(2, TOKENS // 2, 64), parameter(randn(64)), layers)
    (call,) = backend.calls(quant_matmul)
    assert len(call.args[1]) == len(call.args[3]) == 3 and call.kwargs["norm"]
    assert call.kwargs["constant_weights"]
    assert call.kwargs.get("quantize", False) == (linear in (fp8_linear, int8_linear))


@each_linear
def test_a_gated_mlp_is_two_ops(linear, dtype):
    def function(x, gate, up, down):
        hidden = (F.silu(linear(x, *gate).float()) * linear(x, *up)).to(x.dtype)
        return x + linear(hidden, *down)

    layers = layer(48, 64, dtype), layer(48, 64, dtype), layer(64, 48, dtype)
    backend = check(function, randn(TOKENS, 64), *layers, error=0.02)
    first, second = backend.calls(quant_matmul)
    assert first.kwargs["activation"] == "silu" and "residual" in second.kwargs
    assert "aten.mul" not in backend.after[0].code


@each_linear
def test_dynamic_tokens_and_the_crossover(linear, dtype):
    module, counts = torch.nn.Module(), []
    for name, tensor in zip(("weight", "scales", "bias"), layer(32, 64, dtype), strict=True):
        module.register_buffer(name, tensor)

    def function(x):
        return linear(x, module.weight, module.scales, module.bias)

    backend = RecordingBackend(["quant_matmul"], force=False, card=HOPPER)
    for tokens in (TOKENS, 64, 72):
        check(function, randn(tokens, 64), backend=backend, dynamic=True)
        counts.append(len(backend.calls(quant_matmul)))
    assert counts == [1, 1, 0] and len(backend.after) == 2
    assert backend.reasons == {("quant_matmul", "above 64 tokens CUTLASS and cuBLAS are faster")}


def test_scales_per_tensor_static_or_dynamic():
    def function(x, weight, scale, x_scale):
        peak = x.abs().max().float() / 448
        return [
            torch._scaled_mm(to_fp8(x.float() / s), weight.t(), s, scale, out_dtype=x.dtype)
            for s in (x_scale, peak)
        ]

    weight, scale = quantised_weight(32, 64, FP8, (0, 0))
    backend = check(function, randn(3, 64), weight, scale[0, 0], scalar(0.005))
    assert all("static_scale" in call.kwargs for call in backend.calls(quant_matmul))
    assert backend.report.counts == {"quant_matmul": 2}


def test_a_quantiser_is_absorbed_only_with_its_own_scales_and_no_other_reader():
    def function(x, y, weight, scales):
        (first, own), (second, shared) = per_token(x), per_token(y)
        pairs = (first, own * 2), (second, shared)
        products = [
            torch._scaled_mm(q, weight.t(), s, scales.t(), out_dtype=x.dtype) for q, s in pairs
        ]
        return products, shared

    backend = check(function, *randn(2, 3, 64), *layer(32, 64)[:2])
    assert ["x_scales" in call.kwargs for call in backend.calls(quant_matmul)] == [True, True]


def test_integer_products_scaled_in_one_step_on_a_square_result():
    def function(x, weight, scales):
        steps, x_scales = int8_per_token(x)
        return torch._int_mm(steps, weight.t()).float() * (scales.flatten() * x_scales)

    backend = check(function, randn(32, 64), *layer(32, 64, torch.int8)[:2], error=1e-3)
    assert backend.report.counts == {"quant_matmul": 1}


@pytest.mark.parametrize(
    ("block", "dequantise"),
    [
        ((0, 0), lambda w, s: w * s),
        ((1, 128), lambda w, s: (w.view(-1, 128) * s.view(-1, 1)).view(256, 256)),
        ((128, 128), lambda w, s: w * s.repeat_interleave(128, 0).repeat_interleave(128, 1)),
        ((1, 64), lambda w, s: (w.view(256, 4, 64) * s[..., None]).view(256, 256)),
        ((128, 128), lambda w, s: (w.view(2, 128, 2, 128) * s[:, None, :, None]).view(256, 256)),
    ],
)
def test_weight_only_scales_per_tensor_group_and_block(block, dequantise):
    def function(x, weight, scales):
        return F.linear(x, dequantise(weight.float(), scales).to(x.dtype))

    backend = check(function, randn(1, 256), *layer(256, 256, FP8, block)[:2])
    assert backend.report.counts == {"quant_matmul": 1}


@pytest.mark.parametrize(
    ("dequantise", "reason"),
    [
        (lambda w, s: (w.float() - 3) * s, "the weights have zero points"),
        (lambda w, s: (w & 15).float() * s, "the nibbles do not follow each other"),
        (lambda w, s: w.float() * s.t(), "are not per tensor, channel or block"),
        (lambda w, s: w.t().float() * s, "stored as [inputs, outputs]"),
        (lambda w, s: w.float() * s * s, "other steps than a cast and one multiplication"),
        (lambda w, s: w.float() / s, "other steps than a cast and one multiplication"),
        (
            lambda w, s: (w.view(96, 2, 48) * s.expand(96, 2)[..., None]).view(96, 96),
            "not per tensor, channel, group of 64 or 128, or block",
        ),
    ],
)
def test_other_weight_formats_are_reported(dequantise, reason):
    def function(x, weight, scales):
        return F.linear(x, dequantise(weight, scales).to(x.dtype))

    inputs = randn(3, 96), *layer(96, 96, torch.int8)[:2]
    backend = check(function, *inputs, passes=["quant_matmul"], error=0)
    assert not backend.report.counts and reason in str(backend.report)


def test_a_card_without_fp8_is_left_alone_even_by_force():
    backend = RecordingBackend(card=Card("sm_80"))
    check(fp8_linear, randn(3, 64), *layer(32, 64), backend=backend, error=0)
    assert backend.after[0].code == backend.before[0].code
    assert backend.reasons == {("quant_matmul", "sm_80 has no FP8")}


def test_a_weight_that_the_graph_quantises_is_not_read_early():
    def function(x, weight):
        return fp8_linear(x, *per_token(weight))

    (call,) = check(function, randn(3, 64), randn(32, 64)).calls(quant_matmul)
    assert not call.kwargs.get("constant_weights")


def test_one_column_of_blocks_is_not_taken_for_channels():
    def function(x, x_scales, weight, scales):
        return torch._scaled_mm(x, weight.t(), x_scales.t(), scales.t(), out_dtype=torch.bfloat16)

    x = torch.ops.fusion.quantize(randn(4, 2048), group=128, column_major=True)
    backend = check(function, *x, *quantised_weight(16, 2048, FP8, (128, 128)))
    assert backend.report.counts == {"quant_matmul": 1}


def test_a_float32_result_does_not_pass_through_float16_after_its_scale():
    def function(x, weight, scales):
        return F.linear(x, weight.half()) * scales

    x, weight = randn(3, 64, dtype=torch.float16), layer(32, 64, torch.int8)[0]
    backend = check(function, x, weight, 1000 + randn(32, dtype=torch.float32))
    assert backend.report.counts == {"quant_matmul": 1}


def test_the_count_is_of_ops_that_stay_when_a_later_layer_does_not_pay():
    def function(x, gate, up, down):
        return int8_linear(F.silu(int8_linear(x, *gate)) * int8_linear(x, *up), *down)

    backend = RecordingBackend(force=False, card=HOPPER)
    layers = [layer(n, k, torch.int8) for n, k in ((72, 64), (72, 64), (64, 72))]
    torch.compile(function, backend=backend)(randn(TOKENS, 64), *layers)
    assert backend.report.counts["quant_matmul"] == len(backend.calls(quant_matmul)) == 1


def test_masks_and_images_are_no_near_misses():
    def function(a, x, mask):
        image = (x * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)
        return a @ (x * mask), a @ (x + (1 - mask) * -4.0), image

    inputs = randn(3, 8).float(), randn(8, 16).float(), (randn(8, 16) > 0).long()
    assert not check(function, *inputs, passes=["quant_matmul"]).report.skipped


@pytest.mark.parametrize(("tokens", "fused"), [(32, 1), (48, 0)])
def test_a_lone_product_with_scales_per_tensor_pays_up_to_32_tokens(tokens, fused):
    def function(x, weight, scale):
        return torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=torch.bfloat16)

    backend = RecordingBackend(force=False, card=HOPPER)
    check(function, randn(tokens, 64).to(FP8), *layer(32, 64, FP8, (0, 0))[:2], backend=backend)
    assert backend.report.counts["quant_matmul"] == fused
    assert fused or "cuBLAS is faster" in str(backend.report)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot trace it")
def test_the_newer_spelling_of_scaled_mm():
    def function(x, x_scales, weight, scales):
        rows = F.ScalingType.RowWise
        return F.scaled_mm(x, weight.t(), x_scales, rows, scales.t(), rows)

    operands, backend = (*per_token(randn(16, 64)), *layer(32, 64)[:2]), RecordingBackend()
    result = torch.compile(function, backend=backend)(*operands)
    x, x_scales, weight, scales = operands
    expected = torch._scaled_mm(x, weight.t(), x_scales, scales.t(), out_dtype=result.dtype)
    assert backend.report.counts == {"quant_matmul": 1}
    assert relative_error(result, expected.double()) < 0.01


def test_a_float_constant_of_the_quantiser_under_dynamic_shapes():
    def function(x, weight, scales, top):
        x_scales = x.abs().amax(-1, keepdim=True).float() / top
        steps = (x / x_scales).clamp(-top, top).to(FP8)
        return torch._scaled_mm(steps, weight.t(), x_scales, scales.t(), out_dtype=x.dtype)

    backend = check(function, randn(3, 64), *layer(32, 64)[:2], 448.0, dynamic=True)
    assert backend.calls(quant_matmul)[0].kwargs["quantize"]
