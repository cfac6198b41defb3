import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.linear.quant_config import QuantConfig
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import randn
from tests.kernels.helpers import DTYPES, check_op, far_apart, launch
from tests.kernels.quant_cases import EIGHT_BITS, SCHEMES, as_float, quantised_weight

pytestmark = [pytest.mark.slow, pytest.mark.newest]
ops = torch.ops.fusion
KERNELS = {
    "gemv": (1, QuantConfig("gemv", 32, 128, 1, 2)),
    "inline": (1, QuantConfig("inline", 32, 256, 1, 1)),
    "folds": (5, QuantConfig("gemm", 32, 128, 4, 3, folds=2)),
    "splits": (40, QuantConfig("gemm", 128, 128, 4, 2, splits=2, block_tokens=32)),
}
each_kernel = pytest.mark.parametrize(("tokens", "config"), KERNELS.values(), ids=KERNELS)
each_dtype = pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)


def layers(k, *widths, dtype=FP8, block=(1, 0), out=torch.bfloat16):
    weights, scales = zip(*(quantised_weight(n, k, dtype, block) for n in widths), strict=True)
    return list(weights), list(scales), [randn(n, dtype=out) for n in widths]


def check(x, weights, scales, biases, config=None, **options):
    """Against float64 on the steps that our quantiser gives, which has tests of its own."""
    if not options.pop("quantize", False):
        return check_op(QuantMatmul, x, weights, scales, biases, config=config, **options)
    call = QuantMatmul.bind(x, weights, scales, biases, quantize=True, **options)
    out, *total = launch(QuantMatmul, config, **vars(call))
    scheme = {**call.scheme(), "dtype": weights[0].dtype}
    if call.norm:
        norm = call.x_residual, call.norm_weight, call.eps, call.weight_offset
        steps, x_scales, *sums = ops.norm_quant(x, *norm, **scheme)
        torch.testing.assert_close(total, sums)
    else:
        steps, x_scales = ops.quantize(x, **scheme)
    products = [
        as_float(steps, x_scales) @ as_float(*w).T for w in zip(weights, scales, strict=True)
    ]
    call.out_dtype = torch.float64
    exact = call.epilogue(products)
    assert_accurate(out, exact.to(x.dtype), exact)


@each_dtype
def test_the_reference_is_pytorchs(dtype):
    x, ([weight], [scales], [bias]) = randn(3, 32), layers(32, 16, dtype=dtype)
    steps, x_scales = ops.quantize(x, dtype)
    quantised = (steps.float() * x_scales) @ (weight.float() * scales).T + bias
    for first, options in ((x, {"quantize": True}), (steps, {"x_scales": x_scales})):
        call = QuantMatmul.bind(first, [weight], [scales], [bias], out_dtype=x.dtype, **options)
        torch.testing.assert_close(call.reference(), [quantised.bfloat16()])
    plain = F.linear(x.float(), weight.float() * scales, bias.float()).bfloat16()
    torch.testing.assert_close(QuantMatmul.bind(x, [weight], [scales], [bias]).reference(), [plain])


@each_kernel
@each_dtype
def test_siblings_of_odd_sizes_after_add_and_norm(tokens, config, dtype):
    norm = {"norm": True, "x_residual": randn(tokens, 301), "norm_weight": randn(301)}
    weights = layers(301, 37, 5, 18, dtype=dtype)
    check(randn(tokens, 301), *weights, config, quantize=True, **norm)


@each_kernel
@pytest.mark.parametrize(("widths", "group"), [((136, 136), 128), ((272,), 64), ((288,), 128)])
def test_blocks_and_gates_with_a_ragged_last_group(tokens, config, widths, group):
    x = randn(tokens, 336) * torch.logspace(-1, 0.5, 336).to(randn(1))
    weights = layers(336, *widths, block=(128, 128))
    check(x, *weights, config, quantize=True, group=group, activation="silu", constant_weights=True)


@each_kernel
@each_dtype
@pytest.mark.parametrize("block", [(1, 0), (1, 64)], ids=str)
def test_weight_only(tokens, config, dtype, block):
    x, weights = randn(tokens, 208), layers(208, 20, 12, dtype=dtype, block=block)
    check(x, *weights, config, norm=True, norm_weight=randn(208), residual=randn(tokens, 32))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@each_dtype
def test_each_scheme_in_the_prologue(scheme, dtype):
    weights = layers(200, 16, dtype=dtype, block=(0, 0))
    check(randn(1, 200), *weights, KERNELS["inline"][1], quantize=True, **scheme)


@each_kernel
def test_quantised_input_with_column_major_scales_and_strided_operands(tokens, config):
    steps, scales = ops.quantize(randn(tokens, 512), group=128, column_major=True)
    [weight], [grid], _ = layers(512, 144, block=(128, 128))
    weights = [weight[:, :256]], [grid[:, :2].t().contiguous().t()], []
    check(steps[:, 256:], *weights, config, x_scales=scales.t()[:, 2:], out_dtype=torch.bfloat16)


@pytest.mark.parametrize("out", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_default_settings_and_weights_that_need_a_copy(tokens, out):
    [first, second], scales, biases = layers(64, 24, 130, dtype=torch.int8, out=out)
    weights = [first.t().contiguous().t(), second]
    check(randn(tokens, 64, dtype=out), weights, scales, biases)
    check(randn(tokens, 64, dtype=out), weights, scales, biases, quantize=True)


@each_dtype
@pytest.mark.parametrize("group", [0, 128])
def test_a_zero_row_gives_the_bias_and_nan_stays_in_its_row(dtype, group):
    x, (weights, scales, biases) = randn(4, 256), layers(256, 16, dtype=dtype)
    (clean,) = ops.quant_matmul(x, weights, scales, biases, quantize=True, group=group)
    x[0], x[1, 3], x[2, 200] = 0, torch.nan, torch.inf
    (out,) = ops.quant_matmul(x, weights, scales, biases, quantize=True, group=group)
    assert torch.equal(out[0], biases[0]) and torch.equal(out[3], clean[3])
    assert out[1:3].isnan().all()


def test_offsets_past_32_bits():
    check(far_apart(3, 64), *layers(64, 16, dtype=torch.int8))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 32, 50])
@pytest.mark.parametrize("kind", ["token", "block", "int8", "weight only"])
def test_a_real_layers_sizes(tokens, kind):
    options = {"quantize": kind != "weight only", "group": 128 * (kind == "block")}
    stored = {"dtype": torch.int8} if kind == "int8" else {}
    stored |= {"block": (128, 128)} if kind == "block" else {}
    check(randn(tokens, 12288), *layers(12288, 4096, **stored), **options)
    weights, gain = layers(1024, 6144, **stored), randn(1024)
    check(randn(tokens, 1024), *weights, norm=True, norm_weight=gain, activation="silu", **options)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "block", "out", "widths", "options"),
    [
        (2, (1, 0), torch.bfloat16, (19, 5, 16), {}),
        (9, (1, 64), torch.float16, (48,), {"activation": "silu"}),
        (16, (128, 128), torch.bfloat16, (136, 136), {"activation": "gelu", "out_scale": 0.5}),
        (8, (0, 0), torch.float16, (16,), {"activation": "relu", "gated": False}),
    ],
)
def test_the_kernel_for_few_tokens(dtype, tokens, block, out, widths, options):
    if dtype == FP8 and tokens <= 8:
        options = {**options, "quantize": True, "group": 64 * (tokens == 2)}
    config = QuantConfig("few_tokens", 16, 128, 1, 2, 2 if tokens <= 4 else 1)
    x, added, gain = randn(tokens, 336, dtype=out), randn(tokens, 336, dtype=out), randn(336)
    check(
        x, *layers(336, *widths, dtype=dtype, block=block, out=out), x_residual=added, norm=True,
        norm_weight=gain, constant_weights=True, config=config, **options,
    )  # fmt: skip
