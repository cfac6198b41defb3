import pytest
import torch

from fusion_kernels.moe.align import MoeAlign
from fusion_kernels.moe.config import ExpertsConfig, Tiles
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_kernels.moe.weighted_sum import MoeSum
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, check_op, launch

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
ops = torch.ops.fusion
DEEPSEEK = {"scoring": "sigmoid", "renormalize": True, "group_top": 2, "scale": 2.5}


def check_route(logits, top_k, **options):
    (weights, ids), again = (ops.moe_route(logits, top_k, **options) for _ in range(2))
    rounded, expected = MoeRoute.bind(logits, top_k, **options).reference()
    wide = {**as_float64(options), "weights_dtype": None}
    assert torch.equal(ids, expected) and torch.equal(ids, again[1]) and ids.dtype == expected.dtype
    assert_accurate(weights, rounded, MoeRoute.bind(logits.double(), top_k, **wide).reference()[0])
    return weights, ids


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (60, 4), (128, 8), (384, 8), (3, 3)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_routing(experts, top_k, renormalize):
    logits = randn(3, experts)
    weights, _ = check_route(logits, top_k, renormalize=renormalize)
    expected = logits.float().softmax(-1).topk(top_k).values
    torch.testing.assert_close(weights, expected / (expected.sum(1, True) if renormalize else 1))


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (256, {**DEEPSEEK, "groups": 8, "top_groups": 4, "bias": True}),
        (384, {**DEEPSEEK, "bias": True, "eps": 0.5}),
        (160, {"groups": 8, "top_groups": 3, "scale": 16.0}),
        (72, {"groups": 6, "top_groups": 2, "group_top": 2, "bias": True}),
        (24, {"groups": 3, "top_groups": 1, "group_top": 2, "scoring": "none"}),
        (16, {"scoring": "sigmoid", "weights_dtype": torch.bfloat16, "ids_dtype": torch.int64}),
    ],
)
def test_grouped_routing(experts, options):
    options = {**options, "bias": randn(experts, scale=0.1) if "bias" in options else None}
    _, ids = check_route(randn(experts, 4, dtype=torch.float32).t(), 6, **options)
    groups = ids // (experts // options.get("groups", 1))
    assert all(len(set(row)) <= options.get("top_groups", 1) for row in groups.tolist())


def test_ties_go_to_the_earlier_expert_and_group():
    logits = torch.zeros(2, 16, device=DEVICE)
    logits[1, [3, 9, 13]] = 1
    assert check_route(logits, 4)[1].tolist() == [[0, 1, 2, 3], [3, 9, 13, 0]]
    _, ids = check_route(logits, 5, **DEEPSEEK, groups=4, top_groups=2)
    assert ids.tolist() == [[0, 1, 2, 3, 4], [3, 9, 0, 1, 2]]


@pytest.mark.parametrize("options", [{}, {**DEEPSEEK, "groups": 3, "top_groups": 2}])
def test_rows_without_numbers_still_choose_distinct_experts(options):
    logits = randn(5, 24)
    logits[1], logits[2], logits[3, 5], logits[4] = torch.nan, -torch.inf, torch.inf, torch.nan
    padding = torch.arange(5, device=DEVICE) == 4
    weights, ids = ops.moe_route(logits, 4, **options, padding=padding)
    assert all(len(set(row) & set(range(24))) == 4 for row in ids[:4].tolist())
    assert ids[4].tolist() == [-1] * 4 and not weights[4].any()
    assert torch.equal(weights[:1], check_route(logits[:1], 4, **options)[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_router_linear(dtype):
    x, residual, weight = randn(3, 200, dtype=dtype), randn(200, 3, dtype=dtype).t(), randn(70, 200)
    check_op(RouterLinear, x, weight, randn(70), out_dtype=torch.float32)
    norm = {"norm": True, "norm_weight": randn(200), "weight_offset": 1.0}
    check_op(RouterLinear, x, weight, x_residual=residual, constant_weights=True, **norm)


@pytest.mark.parametrize(
    ("tokens", "experts", "block"),
    [(1, 8, 16), (33, 60, 16), (5, 384, 64), (1300, 8, 48), (0, 8, 16)],
)
@pytest.mark.parametrize("spread", ["even", "one expert", "some none"])
def test_alignment(tokens, experts, block, spread):
    if experts > 100 and spread != "even" and DEVICE == "cpu":
        pytest.skip("the interpreter is slow on so many programs")
    bounds = {"even": (0, experts), "one expert": (5, 6), "some none": (-3, experts + 3)}[spread]
    ids = torch.randint(*bounds, (4, tokens), device=DEVICE).t()
    for capacity in (None, ids.numel() + experts * block + 5)[: 1 + (experts == 8)]:
        results = ops.moe_align(ids, experts, block, capacity)
        expected = MoeAlign(ids, experts, block, capacity).reference()
        assert all(map(torch.equal, results, expected))
    choices, owners, used = results
    places = (choices < ids.numel()).nonzero().flatten()
    assert torch.equal(ids.flatten()[choices[places]], owners[places // block].long())
    assert (
        len(places) == ((ids >= 0) & (ids < experts)).sum() and used == (owners >= 0).sum() * block
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_weighted_sum(dtype):
    x, ids = randn(3, 2, 600, dtype=dtype).transpose(0, 1), indices([[0, -1, 2], [7, 8, 1]])
    check_op(MoeSum, x)
    x[0, 1] = x[1, 1] = torch.nan
    (out,) = check_op(MoeSum, x, randn(2, 3).float(), ids, 8)
    assert out.isfinite().all()


SINGLY = ExpertsConfig(Tiles(32, 128), Tiles(64, 64, stages=3))
IN_BLOCKS = ExpertsConfig(Tiles(32, 64, stages=2), Tiles(64, 64, stages=2), 16)
both_kernels = pytest.mark.parametrize("config", [SINGLY, IN_BLOCKS], ids=["singly", "in blocks"])


def layer(tokens=2, experts=8, top_k=2, hidden=144, inner=80, dtype=torch.bfloat16):
    ids = torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices
    return {
        "x": randn(tokens, hidden, dtype=dtype),
        "ids": ids,
        "weights": torch.rand(tokens, top_k, device=DEVICE),
        "gate_up": randn(experts, 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5),
        "down": randn(experts, hidden, inner, dtype=dtype, scale=inner**-0.5),
    }


def quantise(given, rows, columns):
    for name in ("gate_up", "down"):
        experts, n, k = given[name].shape
        grid = -(-n // (rows or n)), -(-k // (columns or k))
        given[name] = (given[name] * 200).to(FP8)
        given[f"{name}_scales"] = (torch.rand(experts, *grid, device=DEVICE) + 0.5) / 200
    return given


def check_experts(config=None, **given):
    def run():
        return launch(MoeExperts, config, **given) if config else ops.moe_experts(**given)

    out, exact = run(), MoeExperts.bind(**as_float64(given)).reference()
    assert torch.equal(out, run())
    assert_accurate(out, MoeExperts.bind(**given).reference(), exact)
    return out


@both_kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts(config, dtype):
    given = layer(dtype=dtype)
    out = check_experts(config, **given)
    x, ids, weights, gate_up, down = as_float64(given).values()
    gate, up = torch.einsum("tknh,th->tkn", gate_up[ids], x).chunk(2, -1)
    plainly = torch.einsum("tkhn,tkn,tk->th", down[ids], gate * gate.sigmoid() * up, weights)
    assert (out - plainly).norm() < 2e-2 * plainly.norm()


@both_kernels
def test_biased_and_interleaved_experts(config):
    options = {"limit": 1.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}
    check_experts(config, **layer(), gate_up_bias=randn(8, 160), down_bias=randn(8, 144), **options)


@both_kernels
@pytest.mark.parametrize("run", [16, 80])
def test_experts_whose_up_rows_come_first(config, run):
    given = {**layer(1), "gate_up_bias": randn(8, 160)}
    expected = check_experts(config, **given)
    for name in ("gate_up", "gate_up_bias"):
        gates, ups = (half.split(run, 1) for half in given[name].chunk(2, 1))
        given[name] = torch.cat([x for pair in zip(ups, gates, strict=True) for x in pair], 1)
    assert torch.equal(check_experts(config, **given, up_first=run), expected)
    for bad in ({"up_first": 32}, {"up_first": -16}, {"up_first": 16, "interleaved": True}):
        with pytest.raises(ValueError, match="up_first"):
            ops.moe_experts(**given, **bad)


@both_kernels
@pytest.mark.parametrize("block", [(0, 0), (1, 0), (128, 128), (1, 64)])
def test_fp8_experts(config, block):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    check_experts(config, **quantise(layer(1, inner=144), *block), down_bias=randn(8, 144))


@both_kernels
def test_padding_rows_and_absent_experts(config):
    given = layer(3)
    given["ids"][1], given["ids"][2, 0], given["weights"][2, 0] = -1, 8, torch.nan
    given["x"][1] = torch.nan
    out = check_experts(config, **given)
    assert not out[1].any() and out.isfinite().all()
    given["ids"][1] = given["ids"][0]  # A row of NaN that does choose harms no other.
    again = launch(MoeExperts, config, **given)
    assert again[1].isnan().all() and torch.equal(again[::2], out[::2])


def test_all_tokens_on_one_expert():
    given = layer(21, hidden=32, inner=16)
    given["ids"][:] = 3
    check_experts(**given)


def test_weights_stored_as_inputs_by_outputs():
    given = layer(1)
    given |= {name: given[name].mT.contiguous().mT for name in ("gate_up", "down")}
    check_experts(**given, interleaved=True, activation="gelu_tanh")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "inner"),
    [(128, 8, 2048, 768), (8, 2, 1024, 3584), (384, 8, 512, 256), (32, 4, 720, 720)],
)
@pytest.mark.parametrize("stored", ["rows", "columns", "tensor scales", "block scales"])
def test_real_sizes_with_their_own_settings(experts, top_k, hidden, inner, stored):
    for tokens in (1, 3, 40, 700):
        given = layer(tokens, experts, top_k, hidden, inner)
        if stored == "columns":
            given |= {name: given[name].mT.contiguous().mT for name in ("gate_up", "down")}
        elif stored != "rows":
            quantise(given, *((128, 128) if "block" in stored else (0, 0)))
        check_experts(**given, interleaved=stored == "columns")
