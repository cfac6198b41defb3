"""`quant_matmul` on 4-bit weights, against float64 on the weights that they stand for."""

import pytest
import torch

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.linear.config import CUBLAS
from fusion_kernels.linear.four_bit_config import FourBitConfig
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, randn
from tests.kernels.four_bit_cases import E0M3, E2M1, joined, layer, words
from tests.kernels.helpers import far_apart, launch

pytestmark = [pytest.mark.slow, pytest.mark.newest]
BF16, FP16 = torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
FORMATS = [
    ("symmetric", "rows", 128),
    ("signed", "rows", 64),
    ("zeros", "rows", 32),
    ("packed zeros", "rows", 0),
    ("bytes", "rows", 32),
    ("mxfp4", "rows", 32),
    ("nvfp4", "rows", 16),
    ("offsets", "machete", 128),
    ("symmetric", "machete", 64),
    ("offsets", "machete", 0),
    ("packed zeros", "marlin", 32),
    ("symmetric", "marlin", 128),
    ("packed zeros", "marlin", 0),
    ("mxfp4", "marlin", 32),
    ("nvfp4", "marlin", 16),
    ("packed zeros", "humming", 32),
    ("nvfp4", "humming", 16),
    ("offsets", "tinygemm", 32),
]
each_format = pytest.mark.parametrize(("kind", "packing", "group"), FORMATS)


def run(x, config, **arguments):
    if config is None:
        return torch.ops.fusion.quant_matmul(x, **arguments)
    return launch(QuantMatmul, config, x, **arguments)


def check(x, layers, config=None, x_order=None, **options):
    """The kernel and the reference, each against float64."""
    arguments = {**joined(layers), "x_order": x_order, **options}
    weights = [each.weight for each in layers]
    if x_order is not None:
        weights = [torch.zeros_like(w).index_add(1, x_order, w) for w in weights]
    plain = x, weights, [each.bias for each in layers]
    exact = FusedLinear.bind(*as_float64(plain), **as_float64(options)).reference()
    call, best = QuantMatmul.bind(x, **arguments), [truth.to(x.dtype) for truth in exact]
    if config is None and call._takes_tiles(call.four_bit_format, HOPPER):
        # That kernel rounds each weight to 16 bits, as these packings' own kernels do.
        rounded = [weight.to(x.dtype) for weight in weights]
        best = launch(FusedLinear, CUBLAS, x, rounded, plain[2], **options)
    for results in (run(x, config, **arguments), call.reference()):
        for result, baseline, truth in zip(results, best, exact, strict=True):
            assert_accurate(result, baseline, truth)


@each_format
@each_dtype
def test_each_format(kind, packing, group, dtype):
    layers = [layer(64, 256, kind, packing, group, dtype)]
    check(randn(3, 256, dtype=dtype), layers, FourBitConfig(64 if dtype == BF16 else 32, 4, 2))


@each_format
def test_every_value_comes_from_its_own_place(kind, packing, group):
    """One-hot rows of x read weights out one by one. Scales span 2**-6 to 2**6 times the usual."""
    arguments, weight, _ = layer(128, 256, kind, packing, group, spread=6 if kind != "nvfp4" else 4)
    columns = torch.tensor([0, 1, 2, 4, 8, 16, 32, 64, 128, 255, 77, 190], device=DEVICE)
    x = torch.eye(256, dtype=BF16, device=DEVICE)[columns]
    (out,) = run(x, FourBitConfig(64, 8, 1), **arguments | {"biases": []})
    torch.testing.assert_close(out.double(), weight[:, columns].T, rtol=2**-8, atol=0)


@each_dtype
@pytest.mark.parametrize(
    ("weight_type", "values"),
    [
        ("uint4", range(16)),
        ("int4", [*range(8), *range(-8, 0)]),
        ("float4_e2m1", E2M1.tolist()),
        ("float4_e0m3", E0M3.tolist()),
    ],
)
def test_every_nibble_at_every_place_of_a_word(weight_type, values, dtype):
    nibbles = (torch.arange(16)[:, None] + torch.arange(8)) % 16
    x, scales = torch.eye(8, dtype=dtype, device=DEVICE), torch.ones(16, 1, device=DEVICE)
    stored = {"weights": [words(nibbles).to(DEVICE)], "weight_scales": [scales], "biases": []}
    (out,) = run(x, None, weight_type=weight_type, **stored)
    assert torch.equal(out.cpu(), torch.tensor(values, dtype=dtype)[nibbles].T)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_every_scale_of_one_byte(kind):
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)[:, None]
    scales = scales.view(torch.float8_e8m0fnu if kind == "mxfp4" else torch.float8_e4m3fn)
    ones, x = words(torch.full((256, 32), 2)).to(DEVICE), torch.eye(32, device=DEVICE)[:1].to(BF16)
    stored = {"weights": [ones], "weight_scales": [scales], "biases": []}
    (out,) = run(x, FourBitConfig(64, 1, 1), weight_type="float4_e2m1", **stored)
    torch.testing.assert_close(out, scales.float().to(BF16).T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "scale", "size"),
    [(BF16, 1e30, 1.0), (BF16, 1e-30, 1.0), (FP16, 6e4, 1e-3), (FP16, 1e-7, 1e4), (FP16, 0, 1.0)],
)
@pytest.mark.parametrize("zero", [0, 15, -128])
def test_extreme_scales_and_zero_points(dtype, scale, size, zero):
    """In float16, a weight that was scaled before the product would overflow or vanish."""
    nibbles, x = torch.randint(16, (16, 128)), (randn(2, 128) * size / 8).abs().to(dtype) / 4
    scales = torch.full((16, 1), scale, dtype=dtype, device=DEVICE)
    zeros = torch.full_like(scales, zero, dtype=torch.int8)
    stored = {"weights": [words(nibbles).to(DEVICE)], "weight_scales": [scales], "biases": []}
    (out,) = run(x, None, weight_type="uint4", weight_zeros=[zeros], **stored)
    exact = x.double() @ ((nibbles.to(DEVICE) - zero) * scales.double()).T
    assert_accurate(out, exact.to(dtype), exact)


@pytest.mark.parametrize(
    ("tokens", "k", "kind", "packing", "group", "widths", "options"),
    [
        (1, 328, "zeros", "rows", 0, (37, 5, 18), {}),
        (4, 200, "bytes", "rows", 0, (20,), {}),
        (9, 288, "packed zeros", "rows", 32, (40,), {"activation": "silu"}),
        (2, 112, "nvfp4", "rows", 16, (24, 24), {"activation": "gelu", "out_scale": 0.5}),
        (35, 192, "offsets", "machete", 64, (32,), {"activation": "silu"}),
        (8, 768, "offsets", "machete", 256, (16, 16), {"activation": "relu", "gated": False}),
        (3, 96, "packed zeros", "marlin", 32, (64,), {"activation": "silu"}),
    ],
)
@pytest.mark.parametrize("inline", [True, False])
def test_ragged_sizes_after_add_and_norm(tokens, k, kind, packing, group, widths, options, inline):
    layers = [layer(n, k, kind, packing, group) for n in widths]
    norm = {"norm": True, "x_residual": randn(tokens, k), "norm_weight": randn(k)}
    config = FourBitConfig(16, 2, 1, True) if inline else None
    check(randn(tokens, k), layers, config, constant_weights=True, **norm, **options)


@pytest.mark.parametrize(
    ("kind", "packing", "group", "k", "gated"),
    [
        ("offsets", "machete", 128, 4736, False),
        ("symmetric", "machete", 64, 2112, True),
        ("packed zeros", "marlin", 32, 2336, True),
        ("nvfp4", "marlin", 16, 1104, False),
        ("zeros", "rows", 128, 2176, True),
    ],
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_rounds_that_end_within_a_step(kind, packing, group, k, gated, tokens):
    norm = {"norm": True, "x_residual": randn(tokens, k), "norm_weight": randn(k)}
    layers = [layer(64 if packing == "marlin" else 32, k, kind, packing, group)]
    check(randn(tokens, k), layers, activation="silu" if gated else None, **norm)


@pytest.mark.parametrize(
    ("tokens", "k", "kind", "packing", "group", "widths", "activation", "dtype"),
    [
        (9, 1152, "offsets", "machete", 128, (64, 64), None, BF16),
        (64, 256, "signed", "machete", 64, (128,), "silu", FP16),
        (17, 512, "offsets", "machete", 0, (64,), None, FP16),
        (2, 640, "packed zeros", "marlin", 32, (128,), "silu", BF16),
        (33, 512, "symmetric", "marlin", 256, (64, 64), "gelu", FP16),
        (16, 256, "mxfp4", "marlin", 32, (64,), None, BF16),
        (5, 256, "nvfp4", "marlin", 16, (64,), None, FP16),
        (2, 256, "signs", "humming", 32, (64,), None, FP16),
        (3, 256, "nvfp4", "humming", 16, (64,), None, BF16),
        (9, 384, "offsets", "tinygemm", 64, (256,), "silu", BF16),
    ],
)
def test_warp_groups(tokens, k, kind, packing, group, widths, activation, dtype):
    layers = [layer(n, k, kind, packing, group, dtype) for n in widths]
    x, n = randn(tokens, k, dtype=dtype), sum(widths) // (2 if activation else 1)
    options = {"activation": activation, "residual": randn(tokens, n, dtype=dtype)}
    call = QuantMatmul.bind(x, **joined(layers), **options)
    assert call._takes_tiles(call.four_bit_format, HOPPER)
    check(x, layers, constant_weights=tokens % 2 == 0, **options)


def test_warp_groups_take_the_largest_scale_of_nvfp4_in_float16():
    found = layer(64, 256, "nvfp4", "marlin", 16, FP16).arguments | {"biases": []}
    found["weight_scales"][0].view(torch.uint8).fill_(0xF7)
    x = randn(2, 256, dtype=FP16, scale=0.1)
    (exact,) = QuantMatmul.bind(x, **found).reference()
    torch.testing.assert_close(run(x, None, **found)[0], exact, rtol=2e-3, atol=1e-2)


def test_a_long_row_goes_round_the_loop():
    layers, config = [layer(16, 1088, "offsets", "machete", 64, FP16)], FourBitConfig(16, 2, 2)
    check(randn(64, 1088, dtype=FP16), layers, config, residual=randn(64, 16, dtype=FP16))


def test_blocks_that_divide_only_the_sum_of_tiled_siblings():
    layers = [layer(48, 64, "offsets", "machete", 64) for _ in range(2)]
    check(randn(1, 64), layers, FourBitConfig(32, 2, 1))


def test_reordered_activations():
    order, layers = (
        torch.randperm(128, device=DEVICE).int(),
        [layer(64, 128, "symmetric", "marlin")],
    )
    check(randn(5, 128), layers, x_order=order, norm=True, norm_weight=randn(128))
    if DEVICE == "cpu":  # On a GPU it is an assertion, which ends the process.
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            check(randn(5, 128), layers, x_order=order + 1)


@pytest.mark.parametrize(
    "stored",
    [
        lambda w: w.view(torch.uint8),
        lambda w: w.t().contiguous().t(),
        lambda w: torch.cat([w, w], 1)[:, : w.shape[1]],
        lambda w: torch.cat([w.view(torch.int8)[:, :1], w.view(torch.int8)], 1)[:, 1:],
    ],
    ids=["bytes", "by columns", "a slice", "unaligned"],
)
def test_other_storage_of_plain_rows(stored):
    found = layer(20, 256, "zeros")
    found.arguments["weights"] = [stored(found.arguments["weights"][0])]
    for _ in range(2):  # The second call replays the first.
        check(randn(2, 512)[:, ::2], [found])


def test_offsets_past_32_bits():
    check(far_apart(3, 128), [layer(16, 128, "symmetric")])


def test_nan_stays_in_its_row():
    x, arguments = randn(3, 128), layer(16, 128, "zeros", group=32).arguments
    (clean,) = run(x, None, **arguments)
    x[0], x[1, 3] = 0, torch.nan
    (out,) = run(x, None, **arguments)
    assert torch.equal(out[0], arguments["biases"][0]) and torch.equal(out[2], clean[2])
    assert out[1].isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_type": "nf4"}, "weight_type must be one of"),
        ({"packing": "marlin"}, "needs multiples of 64 rows and 16 columns"),
        ({"weight_type": "float4_e2m1"}, "has no zero points"),
        ({"quantize": True}, "x cannot be quantised"),
        ({"out_dtype": torch.float32}, "in bfloat16 or float16"),
        ({"weight_scales": [randn(16, 16)]}, "not for groups of 16, 32, 64"),
        ({"weight_scales": [randn(1, 1)]}, r"must have shape \[16, 1\]"),
        ({"weight_zeros": [randn(2, 1)]}, "eight rows to an int32"),
        ({"weight_offsets": [randn(16, 1)]}, "not both"),
        ({"x_order": randn(128)}, "x_order must be 128 integers"),
        ({"weight_type": None, "weights": [randn(16, 128).to(torch.int8)]}, "need a weight_type"),
    ],
)
def test_what_it_does_not_take(change, message):
    with pytest.raises(ValueError, match=message):
        run(randn(1, 128), None, **layer(16, 128, "zeros").arguments | change)


@pytest.mark.gpu
@each_format
def test_a_real_layers_sizes(kind, packing, group):
    long, wide = layer(1024, 8192, kind, packing, group), layer(16384, 512, kind, packing, group)
    for tokens in (1, 13, 64):
        check(randn(tokens, 8192), [long], constant_weights=True)
        check(randn(tokens, 512), [wide], norm=True, norm_weight=randn(512), activation="silu")
