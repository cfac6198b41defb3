import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import CUBLAS, LinearConfig, LinearSizes
from fusion_kernels.linear.fused_linear import FusedLinear
from tests.harness import randn
from tests.kernels.helpers import DTYPES, check_op, far_apart, launch

KERNELS = {
    "gemv": (1, LinearConfig("gemv", 8, 32, num_stages=2, prefetch=128, early_start=True)),
    "gemm": (5, LinearConfig("gemm", 16, 32, num_stages=3, prefetch=128)),
    "inline norm": (9, LinearConfig("gemm", 64, 64, num_stages=2, inline_norm=True)),
    "slices": (3, LinearConfig("gemm", 16, 16, num_stages=3, slices=4, inline_norm=True)),
    "splits": (17, LinearConfig("gemm", 32, 32, num_stages=2, splits=3, prefetch=128)),
    "cublas": (5, CUBLAS),
}
each_kernel = pytest.mark.parametrize(("tokens", "config"), KERNELS.values(), ids=KERNELS)


def layers(k, *widths, dtype=torch.bfloat16):
    weights = [randn(n, k, dtype=dtype, scale=k**-0.5) for n in widths]
    return weights, [randn(n, dtype=dtype) for n in widths]


def prologue(tokens, k, dtype=torch.bfloat16):
    added, weight = randn(tokens, k, dtype=dtype), randn(k, dtype=dtype)
    return {"norm": True, "x_residual": added, "norm_weight": weight}


def test_the_reference_is_pytorchs():
    dtype = torch.float64
    x, residual = randn(3, 24, dtype=dtype), randn(3, 8, dtype=dtype)
    (weights, biases), options = layers(24, 8, 8, dtype=dtype), prologue(3, 24, dtype)
    call = FusedLinear.bind(x, weights, biases, activation="silu", residual=residual, **options)
    total = x + options["x_residual"]
    normed = F.rms_norm(total, (24,), options["norm_weight"], 1e-6)
    gate, up = (F.linear(normed, *layer) for layer in zip(weights, biases, strict=True))
    torch.testing.assert_close(call.reference(), [F.silu(gate) * up + residual, total])


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
def test_siblings_of_odd_sizes_after_add_and_norm(tokens, config, dtype):
    x, options = randn(tokens, 101, dtype=dtype), prologue(tokens, 101, dtype)
    check_op(FusedLinear, x, *layers(101, 37, 5, 18, dtype=dtype), config=config, **options)


@each_kernel
@pytest.mark.parametrize(("widths", "activation"), [((19, 19), "gelu_tanh"), ((48,), "silu")])
def test_gates(tokens, config, widths, activation):
    check_op(
        FusedLinear, randn(tokens, 192), *layers(192, *widths), activation=activation, limit=2.0,
        norm=True, norm_weight=randn(192, dtype=torch.float32), weight_offset=1.0, eps=0.5,
        constant_weights=True, config=config,
    )  # fmt: skip


@each_kernel
def test_a_residual_and_strided_inputs(tokens, config):
    x, weight = randn(tokens, 200)[:, 8:136], randn(40, 160, scale=0.1)[:, 16:144]
    check_op(FusedLinear, x, [weight], [], residual=randn(40, tokens).t(), config=config)


@each_kernel
def test_large_activations_do_not_overflow_float16(tokens, config):
    x, options = randn(tokens, 64, dtype=torch.float16), prologue(tokens, 64, torch.float16)
    x[:, 3], options["norm_weight"][3] = 3e4, 20
    check_op(FusedLinear, x, *layers(64, 16, dtype=torch.float16), config=config, **options)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "gemv"])
def test_nan_in_a_padding_row_stays_there(name):
    tokens, config = KERNELS[name]
    x = randn(tokens, 64)
    x[-1] = torch.nan
    (out,) = launch(FusedLinear, config, x, *layers(64, 16), norm=True)
    assert out[:-1].isfinite().all() and out[-1].isnan().all()


@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 32, 33, 64, 65])
def test_both_sides_of_every_token_threshold(tokens):
    options = prologue(tokens, 64)
    check_op(FusedLinear, randn(tokens, 64), *layers(64, 32, 32), activation="silu", **options)


@pytest.mark.parametrize("tokens", [1, 3])
def test_offsets_beyond_32_bits(tokens):
    config = KERNELS["gemv" if tokens == 1 else "gemm"][1]
    check_op(FusedLinear, far_apart(tokens, 64), [far_apart(3, 64)], [], config=config)


def test_weights_in_any_layout():
    check_op(FusedLinear, randn(1, 32), [randn(32, 16).t(), randn(8, 32)], [], norm=True)


@pytest.mark.parametrize(
    ("k", "widths", "activation"),
    [(1100, (24,), None), (40, (64,), "silu"), (33, (19, 19), None), (8, (16,) * 3, None)],
)
def test_weights_with_dense_columns(k, widths, activation):
    weights, biases = layers(k, *widths)
    check_op(
        FusedLinear, randn(1, k), [w.t().contiguous().t() for w in weights], biases,
        activation=activation, constant_weights=True, **prologue(1, k),
        config=settings.columns_config(LinearSizes(1, 16, k, False, True), HOPPER),
    )  # fmt: skip


def test_an_update_in_place_is_seen():
    x, (weights, _) = randn(1, 64), layers(64, 16, 8)
    (before,) = torch.ops.fusion.fused_linear(x, weights, [], constant_weights=True)
    weights[1].mul_(2)
    (after,) = torch.ops.fusion.fused_linear(x, weights, [], constant_weights=True)
    assert torch.equal(after, torch.cat((before[:, :16], 2 * before[:, 16:]), 1))


def test_a_problem_without_an_entry_gets_a_safe_choice():
    def kernel(tokens, k, card):
        return settings.linear_config(LinearSizes(tokens, 1000, k, False, True), card).kernel

    assert kernel(1, 1000, HOPPER) == kernel(1, 1000, Card("sm_80")) == "gemv"
    assert kernel(1, 1001, HOPPER) == kernel(16, 1000, Card("sm_80")) == "cublas"
    assert kernel(65, 1024, HOPPER) == kernel(1, 1024, Card("gfx942")) == "cublas"
    assert kernel(1, 8200, HOPPER) == "cublas"
    assert settings.linear_config(LinearSizes(1, 1000, 53248, False, False), HOPPER) == CUBLAS
    heads = [
        LinearSizes(1, 151936, k, False, True) for k in (896, 1024, 3072)
    ]  # The second has one.
    assert [settings.linear_config(x, HOPPER).kernel for x in heads] == ["cublas", "gemv", "gemv"]


@pytest.mark.parametrize(
    ("k", "gated", "norm"), [(5376, True, True), (5376, False, False), (8200, False, False)]
)
def test_untuned_settings_for_long_rows(k, gated, norm):
    config = settings.untuned_config(LinearSizes(1, 6, k, gated, norm), HOPPER)
    assert config.kernel == "gemv" and (config.num_stages * config.block_k >= k) == norm
    check_op(
        FusedLinear, randn(1, k), *layers(k, 12), activation="silu" if gated else None,
        constant_weights=True, config=config, **(prologue(1, k) if norm else {}),
    )  # fmt: skip


@pytest.mark.parametrize("vocabulary", [262144, 262208])
def test_the_table_can_take_a_shape_from_the_untuned_kernel(vocabulary):
    head = LinearSizes(1, vocabulary, 5376, gated=False, norm=True)
    assert settings.untuned_config(head, HOPPER).kernel == "gemv"
    assert settings.linear_config(head, HOPPER) == CUBLAS


def test_the_table_format():
    entries = settings.table("sm_90")
    assert entries
    text = settings.format_table(entries, "a card")
    assert settings.parse_table(text) == entries
    with pytest.raises(ValueError, match="version 3"):
        settings.parse_table(text.replace('"version": 1', '"version": 3'))


def layer_norm(k, dtype=torch.bfloat16):
    weight, bias = randn(k, dtype=dtype), randn(2 * k, dtype=dtype)[::2]
    return {"norm": True, "norm_centre": True, "norm_weight": weight, "norm_bias": bias}


def norm_before_the_add(tokens, k, dtype=torch.bfloat16):
    added, weight = randn(k, tokens, dtype=dtype).t(), randn(2 * k, dtype=dtype)[::2]
    return {"x_residual": added, "x_eps": 0.25, "x_weight": weight, "x_weight_offset": 1.0}


def test_the_reference_of_the_other_neighbours_is_pytorchs():
    dtype = torch.float64
    x, residual = randn(3, 24, dtype=dtype), randn(3, 8, dtype=dtype)
    (weights, biases) = layers(24, 8, dtype=dtype)
    options = layer_norm(24, dtype) | norm_before_the_add(3, 24, dtype)
    call = FusedLinear.bind(
        x, weights, biases, activation="relu_squared", gated=False, out_scale=0.3,
        residual=residual, **options,
    )  # fmt: skip
    total = F.rms_norm(x, (24,), 1 + options["x_weight"], 0.25) + options["x_residual"]
    normed = F.layer_norm(total, (24,), options["norm_weight"], options["norm_bias"], 1e-6)
    out = F.linear(normed, *weights, *biases).relu().square() * 0.3 + residual
    torch.testing.assert_close(call.reference(), [out, total])


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_layer_norm_of_rows_far_from_zero(tokens, config, dtype):
    x, options = randn(tokens, 101, dtype=dtype) + 3, layer_norm(101, dtype)
    check_op(FusedLinear, x, *layers(101, 21, 5, dtype=dtype), config=config, **options)


@each_kernel
@pytest.mark.parametrize("then", [{}, {"norm": True, "eps": 0.5}], ids=["alone", "and after"])
def test_a_norm_before_the_add(tokens, config, then):
    options = norm_before_the_add(tokens, 72) | then
    check_op(FusedLinear, randn(tokens, 72), *layers(72, 9, 9), config=config, **options)


@each_kernel
@pytest.mark.parametrize(
    ("activation", "gated"), [("relu_squared", False), ("gelu", False), ("relu", True)]
)
def test_an_activation_then_a_scale_then_a_residual(tokens, config, activation, gated):
    check_op(
        FusedLinear, randn(tokens, 48), *layers(48, 10, 10), activation=activation, gated=gated,
        out_scale=0.22, residual=randn(tokens, 10 if gated else 20), config=config,
    )  # fmt: skip


def test_relu_keeps_nan():
    x = randn(1, 16).fill_(torch.nan)
    (out,) = torch.ops.fusion.fused_linear(x, *layers(16, 4), activation="relu", gated=False)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm_centre": True}, "need norm=True"),
        ({"x_eps": 1e-6}, "x_eps needs x_residual"),
        ({"activation": "silu", "gated": False, "limit": 7.0}, "need gated=True"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.fusion.fused_linear(randn(1, 16), *layers(16, 4), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "k", "widths", "options"),
    [
        (2, 1296, (37, 5, 18), {}),
        (3, 3344, (19, 19), {"activation": "gelu_tanh", "limit": 2.0}),
        (4, 48, (20,), {"activation": "relu_squared", "gated": False, "out_scale": 0.22}),
        (7, 2320, (48,), {"activation": "silu"}),
        (13, 2560, (16, 8), {}),
    ],
)
def test_few_tokens_under_the_shipped_settings(tokens, k, widths, options, dtype):
    """The rows end within a step, and all but one are longer than the queue."""
    x, options = randn(k, tokens, dtype=dtype).t(), options | prologue(tokens, k, dtype)
    sizes = FusedLinear.bind(x, *layers(k, *widths), **options).sizes
    check_op(
        FusedLinear, x, *layers(k, *widths, dtype=dtype), constant_weights=tokens % 2 == 0,
        config=settings.few_tokens_config(sizes, tokens),
        residual=randn(tokens, sizes.n, dtype=dtype), **options,
    )  # fmt: skip


def test_float32_does_not_get_the_settings_of_16_bits():
    call = FusedLinear.bind(torch.empty(64, 2304), [torch.empty(2304, 2304)], [])
    assert call.config_for(call.sizes, HOPPER) == CUBLAS


@pytest.mark.parametrize("start, width", [(1, 80), (0, 72)], ids=["start", "stride"])
def test_few_tokens_leaves_unaligned_rows_to_cublas(start, width):
    weight = randn(16, width, scale=0.1)[:, start : start + 64]
    config = settings.few_tokens_config(LinearSizes(16, 16, 64, False, False))
    check_op(FusedLinear, randn(5, 64), [weight], [], config=config)


@pytest.mark.parametrize(
    ("tokens", "n", "k", "gated", "kernel"),
    [
        (2, 4096, 4096, False, "few_tokens"),
        (9, 4096, 4096, False, "gemm"),
        (33, 4000, 4000, True, "gemm"),
        (8, 4000, 4008, False, "cublas"),
        (8, 128, 4000, False, "cublas"),
        (8, 128256, 4000, False, "cublas"),
        (32, 28672, 8192, True, "cublas"),
        (33, 5120, 16384, False, "cublas"),
        (32, 5120, 16384, False, "gemm"),
        (33, 5120, 8192, False, "gemm"),
        (33, 4096, 16384, False, "gemm"),
        (33, 7168, 16384, False, "gemm"),
    ],
)
def test_the_rules_above_one_token(tokens, n, k, gated, kernel):
    sizes = LinearSizes(settings.bucket(tokens), n, k, gated, False)
    assert settings.linear_config(sizes, HOPPER, tokens).kernel == kernel
    assert settings.linear_config(sizes, Card("sm_80"), tokens) == CUBLAS


@pytest.mark.parametrize(
    ("n", "k", "gated", "norm", "kernel"),
    [
        (4000, 2560, False, True, "gemm"),
        (4000, 2000, False, True, "few_tokens"),
        (4000, 4000, True, True, "few_tokens"),
        (4000, 7168, True, True, "gemm"),
        (4000, 8192, False, False, "few_tokens"),
        (6144, 4000, False, False, "few_tokens"),
        (7168, 4000, False, False, "gemm"),
    ],
)
def test_wide_models_take_gemm_from_5_tokens(n, k, gated, norm, kernel):
    sizes = LinearSizes(16, n, k, gated, norm)
    found = [settings.linear_config(sizes, HOPPER, tokens).kernel for tokens in (4, 5, 8)]
    assert found == ["few_tokens", kernel, kernel]
