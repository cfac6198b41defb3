"""Latent attention: paged, sparse and masked, and FlashMLA's functions on top of them."""

import math
import random

import pytest
import torch

from fusion_kernels import flash_mla
from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.head_linear import HeadLinear
from fusion_kernels.mla.masked import MlaAttention
from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing.accuracy import assert_accurate, relative_error
from fusion_passes.timing import capture
from tests.harness import DEVICE, indices, randn
from tests.kernels import attention_cases
from tests.kernels.attention_cases import NAN, additive, causal_mask
from tests.kernels.helpers import DTYPES, check_op, launch
from tools.latent_caches import packed

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
ops = torch.ops.fusion
SPLIT = AttentionConfig(16, 16, programs=24, merge_splits=4, merge_shares=1, merge_rows=8)
BOTH_WAYS = pytest.mark.parametrize("config", [None, SPLIT], ids=["default", "split"])
SMALL = (128, 16) if DEVICE == "cpu" else (512, 64)


def paged(requests, heads=4, widths=SMALL, page=16, dtype=torch.bfloat16, **options):
    """The arguments of `mla_decode` for `requests` of (queries, keys). Unused slots hold NaN."""
    q, cache, _, table, starts, lengths = attention_cases.paged(
        requests, heads, 1, sum(widths), page, dtype, **options
    )
    return *q.split(widths, -1), cache[:, 0], table, lengths, starts


def check_exactly(op, *args, **kwargs):
    """`check_op`, for results that hold -inf."""
    config = kwargs.pop("config", None)
    results = (
        op.overload(*args, **kwargs) if config is None else launch(op, config, *args, **kwargs)
    )
    wide = [x.double() if x.dtype in DTYPES else x for x in args if isinstance(x, torch.Tensor)]
    rounded = op.bind(*args, **kwargs).reference()
    exact = op.bind(*wide, **kwargs).reference()
    assert_accurate(results[0], rounded[0], exact[0])
    tolerance = 1e-4 if args[2].dtype != torch.uint8 else 0.03  # Unpacking rounds to 16 bits.
    for result, truth in zip(results[1:], exact[1:], strict=True):
        torch.testing.assert_close(result, truth.float(), atol=tolerance, rtol=1e-5)
    return results


@pytest.mark.parametrize("heads", [16, 40, 128])
def test_decode_at_deepseeks_sizes(heads):
    check_exactly(MlaDecode, *paged([(1, 70), (2, 33)], heads, (512, 64), page=64))


@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_dtypes_and_odd_widths(dtype):
    check_exactly(MlaDecode, *paged([(1, 40), (3, 9)], 3, (48, 8), page=5, dtype=dtype), scale=0.2)


@BOTH_WAYS
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_queries_empty_requests_and_padding(config, causal):
    arguments = paged([(1, 150), (0, 7), (5, 21), (1, 0), (3, 2)], padding=2)
    out, lse = check_exactly(MlaDecode, *arguments, causal=causal, config=config)
    unseen = [6, 7, 10, 11] if causal else [6, 10, 11]
    assert not out[unseen].any() and lse[unseen].isneginf().all()


@BOTH_WAYS
def test_without_query_starts_the_requests_share_the_tokens(config):
    *arguments, starts = paged([(2, 90), (2, 17), (2, 2)])
    results = check_exactly(MlaDecode, *arguments, config=config)
    torch.testing.assert_close(results, ops.mla_decode(*arguments, starts), atol=0.02, rtol=0.02)


def test_decode_in_equal_ranges():
    config = AttentionConfig(16, 16, programs=3, merge_rows=4, merge_splits=2, equal_ranges=True)
    check_exactly(MlaDecode, *paged([(1, 70), (0, 0), (2, 40)], padding=1), config=config)


def test_an_fp8_cache_with_a_scale():
    scale = torch.tensor(0.37, device=DEVICE)
    check_exactly(MlaDecode, *paged([(1, 50), (2, 20)], fp8=True), cache_scale=scale)


def test_prefill_at_once_in_chunks_and_by_token_agree():
    q, q_rope, cache, table, *_ = paged([(9, 9)], dtype=torch.float32, widths=(32, 16), page=4)

    def in_pieces(*ends):
        pieces = map(slice, (0, *ends), ends)
        return [ops.mla_decode(q[p], q_rope[p], cache, table, indices([p.stop]))[0] for p in pieces]

    (whole,) = in_pieces(9)
    torch.testing.assert_close(torch.cat(in_pieces(4, 9)), whole)
    torch.testing.assert_close(torch.cat(in_pieces(*range(1, 10))), whole)


def sparse(tokens=4, heads=4, count=70, widths=SMALL, dtype=torch.bfloat16):
    """Slots that nothing names hold NaN. Blocks lie further apart than their size."""
    cache = randn(9, 2, 16, sum(widths), dtype=dtype)[:, 0]
    cache[0] = cache[-1] = NAN
    chosen = torch.rand(tokens, 112, device=DEVICE).argsort()[:, :count] + 16
    return *randn(tokens, heads, sum(widths), dtype=dtype).split(widths, -1), cache, chosen.int()


@BOTH_WAYS
@pytest.mark.parametrize("stored", ["bfloat16", "FP8", "packed"])
def test_sparse_attention_ignores_what_is_no_index(config, stored):
    q, q_rope, cache, chosen = sparse()
    chosen[0, ::3], chosen[1, :40], chosen[2, 5:] = -1, 144, 2**31 - 1
    chosen[3, ::2], chosen[3, 1::2] = -1, 144
    options = {"cache_scale": torch.tensor([1.7], device=DEVICE)} if stored == "FP8" else {}
    cache = {"bfloat16": cache, "FP8": cache.to(FP8), "packed": packed(cache, SMALL[0])}[stored]
    out, peaks, lse = check_exactly(MlaSparse, q, q_rope, cache, chosen, config=config, **options)
    assert not out[3].any() and peaks[3].isneginf().all() and lse[3].isneginf().all()


@BOTH_WAYS
def test_sparse_lengths_and_wide_indices(config):
    q, q_rope, cache, chosen = sparse()
    chosen = chosen.long()
    chosen[0, 20:], chosen[2, 3] = 0, 2**32 + 20
    lengths = indices([20, 0, 999, -4])
    out, *_ = check_exactly(MlaSparse, q, q_rope, cache, chosen, lengths=lengths, config=config)
    assert not out[[1, 3]].any()


@pytest.mark.parametrize(("heads", "is_packed"), [(16, True), (128, False), (128, True)])
def test_sparse_attention_at_deepseeks_sizes(heads, is_packed):
    q, q_rope, cache, chosen = sparse(2, heads, widths=(512, 64))
    check_exactly(MlaSparse, q, q_rope, packed(cache, 512) if is_packed else cache, chosen)


def test_the_logarithms_are_natural():
    q, cache = torch.ones(1, 1, 32, device=DEVICE), torch.ones(1, 3, 32, device=DEVICE)
    _, peak, lse = ops.mla_sparse(*q.chunk(2, -1), cache, indices([[0, 2, -1]]), scale=0.125)
    assert (peak.item(), lse.item()) == pytest.approx((4, 4 + math.log(2)))


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["boolean", "additive", "holes", "none"])
def test_masked_attention(kind, config):
    q, cache = randn(2, 3, 4, sum(SMALL)), randn(2, 1, 80, sum(SMALL))
    mask = causal_mask(3, 80, 60, padding=(0, 35))
    masks = {"boolean": mask, "holes": mask & (randn(80) > 0)}
    masks["additive"] = additive(mask, hidden=-math.inf) + randn(80)
    if kind != "none":
        cache[:, :, 60:] = NAN
    check_op(
        MlaAttention, *q.split(SMALL, -1), *cache.split(SMALL, -1), masks.get(kind), config=config
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "k", "n"), [(1, 128, 512), (35, 512, 128), (3, 24, 40)])
def test_head_linear(tokens, k, n, dtype):
    x, weight = randn(tokens, 2, k + 8, dtype=dtype)[..., :k], randn(2, n, k, dtype=dtype).mT
    (expected,) = check_op(HeadLinear, x, weight, True)
    out = torch.zeros_like(randn(tokens, 2, 2 * n, dtype=dtype))
    ops.head_linear_into(out[..., :n], x, weight)
    assert torch.equal(out[..., :n], expected) and not out[..., n:].any()


def test_flash_mlas_dense_convention():
    q, q_rope, cache, table, lengths, _ = paged([(2, 40), (2, 19)])
    expected, lse = ops.mla_decode(q, q_rope, cache, table, lengths)
    whole = torch.cat((q, q_rope), -1).unflatten(0, (2, 2))
    for plan in (flash_mla.get_mla_metadata(), flash_mla.get_mla_metadata(lengths, 8, 1)):
        results = flash_mla.flash_mla_with_kvcache(
            whole, cache[:, :, None], table, lengths, SMALL[0], *plan, causal=True
        )
        assert torch.equal(results[0], expected.unflatten(0, (2, 2)))
        assert torch.equal(results[1], lse.unflatten(0, (2, 2)).transpose(1, 2))
    with pytest.raises(ValueError, match="block_table and cache_seqlens are needed"):
        flash_mla.flash_mla_with_kvcache(whole, cache[:, :, None], None, None, SMALL[0], *plan)


def test_flash_mlas_sparse_conventions():
    q, q_rope, cache, chosen = sparse()
    whole, sinks = torch.cat((q, q_rope), -1), randn(4, dtype=torch.float32) + 4
    chosen[3] = -1
    expected, peaks, lse = ops.mla_sparse(q, q_rope, cache, chosen, 0.1)
    keys, out = cache.flatten(0, 1)[:, None], torch.empty_like(expected)
    results = flash_mla.flash_mla_sparse_fwd(
        whole, keys, chosen[:, None], 0.1, SMALL[0], sinks, out=out
    )
    assert results[0] is out
    for bad in ({"attn_sink": sinks[:1]}, {"out": out[None]}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must"):
            flash_mla.flash_mla_sparse_fwd(whole, keys, chosen[:, None], 0.1, SMALL[0], **bad)
    assert lse[3].isneginf().all() and results[2][3].isposinf().all()
    torch.testing.assert_close((results[1], results[2][:3]), (peaks, lse[:3]))
    share = lse.exp() / (lse.exp() + sinks.exp())
    torch.testing.assert_close(out, (expected * share[..., None]).bfloat16())

    decoded, _ = flash_mla.flash_mla_with_kvcache(
        whole.unflatten(0, (2, 2)), packed(cache, SMALL[0])[:, :, None].view(FP8), None, None,
        SMALL[0], softmax_scale=0.1, is_fp8_kvcache=True, indices=chosen.unflatten(0, (2, 2)),
        topk_length=indices([70, 70], torch.int32),
    )  # fmt: skip
    assert relative_error(decoded, expected.double()) < 0.1  # FP8 keeps 3 bits of each value.


def test_flash_mla_on_heads_that_are_all_value():
    kv, q = randn(40, 512), randn(2, 1, 4, 512)
    exact = (q[0].double() @ kv.double().T * 512**-0.5).softmax(-1) @ kv.double()
    unfused = (q[0] @ kv.T * 512**-0.5).softmax(-1) @ kv
    table, lengths = indices([[0, 1], [0, 0]], torch.int32), indices([40, 0], torch.int32)
    chosen = torch.stack((torch.arange(40), torch.full((40,), -1)))[:, None].to(table)
    dense = q, kv.view(2, 20, 1, 512), table, lengths, 512
    decoded = flash_mla.flash_mla_with_kvcache(*dense, enable_batch_invariant=False)
    out, _, lse = flash_mla.flash_mla_sparse_fwd(q[:, 0], kv[:, None], chosen, 512**-0.5)
    for result, sums in (decoded, (out[:, None], lse)):
        assert_accurate(result[0], unfused, exact)
        assert not result[1].any() and sums[1].isposinf().all() and sums[0].isfinite().all()
    with pytest.raises(ValueError, match="enable_batch_invariant is not taken"):
        flash_mla.flash_mla_with_kvcache(*dense, enable_batch_invariant=True)
    for size in (528, 584):  # DeepSeek-V4's formats, which must not be misread.
        cache = torch.zeros(2, 20, 1, size, dtype=torch.uint8, device=DEVICE)
        with pytest.raises(ValueError, match="packed cache needs keys with a rotated part"):
            flash_mla.flash_mla_with_kvcache(
                q, cache, None, None, 512, is_fp8_kvcache=True, indices=chosen
            )


@pytest.mark.gpu
def test_a_captured_decode_follows_new_lengths():
    q, q_rope, cache, table, lengths, _ = paged([(1, 3000), (1, 700), (1, 64)], 16)
    full, results = lengths.clone(), []
    lengths.fill_(1)
    ops.mla_decode(q, q_rope, cache, table, lengths)
    graph = capture(lambda: results.extend(ops.mla_decode(q, q_rope, cache, table, lengths)))
    for divisor in (1, 7, 100):
        lengths.copy_(full // divisor)
        graph.replay()
        expected = check_exactly(MlaDecode, q, q_rope, cache, table, lengths)
        torch.testing.assert_close(tuple(results), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_slots_past_2_to_the_31_elements():
    cache = torch.empty(60_000, 64, 576, dtype=torch.bfloat16, device=DEVICE)
    latent, q = randn(3, 576), randn(1, 16, 576).split(SMALL, -1)
    slots = indices([0, 1, 2]) + 59_999 * 64
    ops.mla_write_cache(*latent.split(SMALL, -1), cache, slots)
    expected = MlaSparse.bind(*q, latent[None], indices([[0, 1, 2]])).reference()[0]
    dense = ops.mla_decode(*q, cache, indices([[59_999]]), indices([3]))
    for out, *_ in (dense, ops.mla_sparse(*q, cache, slots[None].int())):
        assert relative_error(out, expected.double()) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "requests"), [(16, 3), (16, 20), (16, 70), (128, 40), (16, 300)])
def test_mixed_batches_that_fill_the_card(heads, requests):
    rng = random.Random(0)
    sizes = [rng.choice((1, 1, 1, 2, 15, 16)) for _ in range(requests)]
    arguments = paged([(n, n + rng.randrange(400)) for n in sizes], heads)
    options = {"max_query_len": 16, "settled_tables": True}
    expected, _ = check_exactly(MlaDecode, *arguments, **options)
    assert all(torch.equal(ops.mla_decode(*arguments, **options)[0], expected) for _ in range(200))
