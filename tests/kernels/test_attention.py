import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.mask_ranges import MaskRanges
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, randn
from tests.kernels.attention_cases import NAN, additive, causal_mask, dense
from tests.kernels.helpers import DTYPES, far_apart, launch

pytestmark = [pytest.mark.slow, pytest.mark.newest]
ops = torch.ops.fusion
SPLIT = AttentionConfig(
    16, 16, programs=24, max_splits=8, merge_rows=8, merge_splits=4, merge_shares=1
)
KINDS = {
    "boolean": lambda mask: mask,
    "lowest": additive,
    "infinite": lambda mask: additive(mask, torch.float32, float("-inf")),
}


def check(q, k, v, mask=None, config=None, **options):
    """Compare with the reference in float64. The mask keeps its dtype, and so its lowest value."""
    run = ops.attention if config is None else lambda *a, **k: launch(Attention, config, *a, **k)
    out = run(q, k, v, mask, **options)
    if DEVICE == "cuda":  # A replay. The interpreter is too slow to do everything twice.
        assert torch.equal(out, run(q, k, v, mask, **options))
    exact = Attention.bind(*as_float64((q, k, v)), mask, **options).reference()
    assert_accurate(out, Attention.bind(q, k, v, mask, **options).reference(), exact)
    assert out.is_contiguous()
    return out


@pytest.mark.parametrize("kind", ["boolean", "infinite", "causal", "bias"])
def test_the_definition_is_pytorchs(kind):
    q, k, v = (x.double().cpu() for x in dense(2, 5, 9))
    mask = {"causal": None, "bias": torch.randn(2, 4, 5, 9)}.get(kind)
    if kind in KINDS:
        mask = KINDS[kind](causal_mask(5, 9, 7, (0, 4))).cpu()
    ours = Attention.bind(q, k, v, mask, 0.2, kind == "causal").reference()
    mask = mask if mask is None or kind == "boolean" else mask.double()
    theirs = F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=kind == "causal", scale=0.2, enable_gqa=True
    )
    torch.testing.assert_close(ours, theirs.transpose(1, 2))


@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256, 512])
@pytest.mark.parametrize("length", [1, 40])
def test_head_sizes(dim, length):
    check(*dense(1, length, 100, dim=dim), causal_mask(length, 100, 70))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (7, 1), (6, 2)])
def test_groups_and_dtypes(dtype, heads, kv_heads):
    check(*dense(2, 3, 70, heads, kv_heads, dtype=dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 4, 37])
@pytest.mark.parametrize("window", [None, 9])
def test_left_padding_and_unused_slots_are_not_read(kind, length, window):
    q, k, v = dense(2, length, 128)
    mask = causal_mask(length, 128, 90, (0, 33), window)
    unused = ~mask.any(2)[..., None]
    k, v = k.masked_fill(unused, NAN), v.masked_fill(unused, NAN)
    check(q, k, v, KINDS[kind](mask), config=SPLIT if length == 4 else None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("config", [None, SPLIT])
def test_a_fully_masked_row_is_what_pytorch_makes_it(kind, config):
    q, k, v = dense(2, 6, 40)
    mask = KINDS[kind](causal_mask(6, 40, 6, (0, 2)))
    out = check(q, k, v, mask, config=config)
    if kind == "lowest":  # The lowest float swallows every score, which leaves the mean.
        mean = v[1].float().mean(1).repeat_interleave(2, 0)
        torch.testing.assert_close(out[1, 0].float(), mean, atol=0.01, rtol=0.01)
    else:
        assert not out[1, :2].any() and out[1, 2:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_sliding_cache_that_has_wrapped(kind):
    q, k, v = dense(1, 2, 96)
    mask = causal_mask(2, 96, 96, window=50).roll(20, -1)
    k[:, :, 20:65] = v[:, :, 20:65] = NAN
    check(q, k, v, KINDS[kind](mask), config=SPLIT)


@pytest.mark.parametrize("kind", KINDS)
def test_a_decodes_one_row_of_mask_with_holes(kind):
    q, k, v = dense(3, 1, 45)
    mask = randn(3, 1, 1, 45) > 0
    k, v = (x.masked_fill(~mask.mT, NAN) for x in (k, v))
    mask[2], k[2], v[2] = False, *randn(2, *k.shape[1:])
    check(q, k, v, KINDS[kind](mask), config=SPLIT)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 5), (1, 4, 5), (2, 4, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_any_mask_and_any_bias(shape, causal):
    inputs, holes = dense(2, 5, 70), randn(*shape, 70) > 0
    check(*inputs, holes, causal=causal)
    bias = randn(*shape, 70, dtype=torch.float32).masked_fill(holes, float("-inf"))
    check(*inputs, bias, causal=causal, config=SPLIT)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("kind", ["boolean", "lowest"])
def test_scale_softcap_and_sinks(length, kind):
    inputs, mask = dense(1, length, 100), KINDS[kind](causal_mask(length, 100, 80))
    check(*inputs, mask, scale=0.3, softcap=5.0)
    check(*inputs, mask, sinks=randn(4) + 4)


def test_a_boolean_mask_adds_nothing_to_the_scores_beside_a_sink():
    check(*dense(1, 1, 20, dtype=torch.float32), randn(1, 1, 1, 20) > 0, sinks=randn(4) + 4)


@pytest.mark.parametrize(("length", "keys"), [(70, 70), (33, 100), (100, 33)])
def test_causal_counts_from_the_first_key(length, keys):
    config = dataclasses.replace(SPLIT, interior=True)
    check(*dense(1, length, keys), causal=True, config=config)


def test_values_of_another_size_and_any_strides():
    q, k = randn(1, 4, 3, 96).transpose(1, 2), randn(1, 2, 96, 50).mT
    check(q, k, randn(1, 50, 2, 128).transpose(1, 2)[..., ::2])


def test_offsets_beyond_32_bits():
    k = far_apart(3, 64)[None, None]
    check(randn(1, 1, 2, 64), k, k)


@pytest.mark.parametrize("sizes", [(0, 1, 8), (1, 0, 8), (1, 2, 0)])
def test_nothing_to_do(sizes):
    q, k, v = dense(*sizes)
    out = ops.attention(q, k, v, torch.ones(1, 1, 1, sizes[2], dtype=torch.bool, device=DEVICE))
    assert out.shape == q.shape and not out.any()


@pytest.mark.parametrize("kind", KINDS)
def test_ranges(kind):
    rows = [[0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]
    mask = KINDS[kind](torch.tensor([[rows]], device=DEVICE).bool())
    empty = [0, 4, 2] if kind == "lowest" else [0, 0, 0]
    assert ops.mask_ranges(mask).tolist() == [[[[1, 3, 0], [0, 4, 1], empty, [0, 4, 0]]]]
    mask = KINDS[kind](torch.cat((causal_mask(3, 5000, 4500), randn(1, 1, 3, 5000) > 3)))
    assert torch.equal(ops.mask_ranges(mask), MaskRanges(mask).reference())


def test_ranges_that_are_passed_in_give_the_same_bits():
    inputs = *dense(2, 1, 64), causal_mask(1, 64, 50, (0, 7))
    shared = ops.attention(*inputs, ranges=ops.mask_ranges(inputs[3]), settled_ranges=True)
    assert torch.equal(shared, ops.attention(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"q": randn(1, 2, 3, 64)}, "3 heads of q cannot be grouped over 2"),
        (lambda: {"q": randn(1, 2, 4, 32)}, "q's head size is 32 but the keys' is 64"),
        (lambda: {"v": randn(1, 2, 8, 528)}, "head size 528 is not in 1..512"),
        (lambda: {"v": randn(1, 2, 7, 64)}, r"k is \[1, 2, 8, 64\] but v is"),
        (lambda: {"k": randn(1, 2, 8, 64).half()}, "but k is torch.float16"),
        (lambda: {"mask": randn(1, 1, 3, 8)}, "does not broadcast"),
        (lambda: {"mask": randn(1, 1, 2, 8).int()}, "mask must be bool"),
        (lambda: {"softcap": 0.0}, "softcap must be positive"),
        (lambda: {"sinks": randn(2)}, "one value for each of 4 heads"),
        (lambda: {"ranges": randn(1, 1, 2, 3).int()}, "ranges must be mask_ranges"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=f"fusion::attention: .*{message}"):
        ops.attention(**dict(zip("qkv", dense(1, 2, 8), strict=True)) | change())
