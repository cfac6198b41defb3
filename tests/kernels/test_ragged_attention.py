import dataclasses
import math
import random

import pytest
import torch

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.ragged import PagedAttention, VarlenAttention
from fusion_kernels.attention.write_kv_cache import WriteKVCache
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, indices, randn
from tests.kernels.attention_cases import NAN, packed, paged
from tests.kernels.helpers import DTYPES, launch

pytestmark = [pytest.mark.slow, pytest.mark.newest]
ops = torch.ops.fusion
SPLIT = AttentionConfig(
    16, 16, programs=24, max_splits=8, merge_rows=8, merge_splits=4, merge_shares=1
)
RANGES = AttentionConfig(
    16, 16, programs=10, merge_rows=4, merge_splits=2, merge_shares=1, equal_ranges=True
)
MIXED = [(1, 70), (40, 40), (0, 0), (3, 33), (37, 100), (0, 20), (1, 1)]


def check(op, *args, config=None, **options):
    """Compare the output and the log-sum-exp with the reference in float64."""
    options["return_lse"] = True
    run = op.overload if config is None else lambda *a, **k: launch(op, config, *a, **k)
    out, lse = run(*args, **options)
    if DEVICE == "cuda":  # A replay. The interpreter is too slow to do everything twice.
        assert all(map(torch.equal, (out, lse), run(*args, **options)))
    rounded, _ = op.bind(*args, **options).reference()
    options.pop("out_dtype", None)
    exact, exact_lse = op.bind(*as_float64(args), **as_float64(options)).reference()
    assert_accurate(out, rounded, exact)
    torch.testing.assert_close(lse, exact_lse.float(), atol=1e-4, rtol=1e-5)
    return out, lse


def options_of(name):
    slopes = 2.0 ** -indices(range(1, 5)).float()
    each = {
        "plain": {},
        "bidirectional": {"causal": False},
        "window": {"window": 19},
        "bidirectional window": {"causal": False, "window": 19},
        "softcap": {"softcap": 4.0, "scale": 0.2},
        "alibi": {"alibi_slopes": slopes},
        "sinks": {"sinks": randn(4) + 3},
    }
    every = {"window": 30, **each["softcap"], **each["alibi"], **each["sinks"]}
    return {"causal": True} | each.get(name, every)


OPTIONS = [
    "plain",
    "bidirectional",
    "window",
    "bidirectional window",
    "softcap",
    "alibi",
    "sinks",
    "all",
]


def test_the_definition_key_by_key():
    q, k, v, table, starts, lengths = as_float64(paged([(1, 5), (3, 40)]))
    options = as_float64(options_of("all"))
    out, lse = PagedAttention.bind(
        q, k, v, table, starts, lengths, return_lse=True, **options
    ).reference()
    token, head, position = 2, 3, 38
    total, weighted = math.exp(options["sinks"][head]), 0
    for key in range(position - 29, position + 1):
        place = table[1, key // 16], head // 2, key % 16
        score = 4 * math.tanh(0.2 * q[token, head] @ k[place] / 4)
        weight = math.exp(score - options["alibi_slopes"][head] * (position - key))
        total, weighted = total + weight, weighted + weight * v[place]
    torch.testing.assert_close(out[token, head], weighted / total)
    assert lse[token, head].item() == pytest.approx(math.log(total))


@pytest.mark.parametrize("name", OPTIONS)
def test_mixed_batches(name):
    check(PagedAttention, *paged(MIXED), **options_of(name))


@pytest.mark.parametrize("name", ["plain", "bidirectional window", "all"])
def test_split_decodes(name):
    check(PagedAttention, *paged([(1, 150), (4, 20)]), config=SPLIT, **options_of(name))


@pytest.mark.parametrize(("name", "page"), [("plain", 16), ("bidirectional", 8), ("all", 8)])
def test_equal_ranges(name, page):
    """A request in many pieces, short ones that share a range, two tiles of rows, and padding."""
    requests = [(1, 150), (0, 0), (1, 0), (4, 3), (0, 20), (9, 40), (1, 16), (0, 0)]
    inputs = paged(requests, page=page, padding=2)
    check(PagedAttention, *inputs, config=RANGES, **options_of(name))


@pytest.mark.parametrize("lengths", [(70, 60), (40, 33, 48, 30, 40), (20, 17) * 5])
def test_equal_ranges_over_alike_requests(lengths):
    """They are padded, to two ranges each, to one, and to half of one."""
    check(PagedAttention, *paged([(1, n) for n in lengths], 2, 2, 32), config=RANGES)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "name"), [(128, "all"), (256, "plain")])
def test_many_requests_with_drafts(dim, name):
    pick = random.Random(0)
    requests = [(pick.randrange(5), pick.randrange(4, 900)) for _ in range(90)] + [(1, 20000)]
    inputs = paged(requests, dim=dim, padding=3)
    check(PagedAttention, *inputs, max_query_len=4, **options_of(name))


def test_equal_ranges_with_more_programs_than_work():
    config = dataclasses.replace(RANGES, programs=24, merge_rows=2, merge_shares=2)
    check(PagedAttention, *paged([(2, 170)], 2, 1), config=config, sinks=randn(2))


@pytest.mark.parametrize("name", OPTIONS)
def test_without_a_cache(name):
    check(VarlenAttention, *packed([(40, 40), (0, 0), (3, 33), (70, 70)]), **options_of(name))


@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256, 512])
def test_head_sizes(dim):
    check(PagedAttention, *paged([(1, 70), (36, 50)], dim=dim))
    check(VarlenAttention, *packed([(70, 70)], 2, 2, dim))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (7, 1), (71, 1)])
def test_groups_and_dtypes(dtype, heads, kv_heads):
    check(PagedAttention, *paged([(1, 40), (2, 9)], heads, kv_heads, dtype=dtype))


@pytest.mark.parametrize("page", [1, 16, 48, 256])
def test_lengths_on_both_sides_of_a_block_boundary(page):
    lengths = [edge + step for edge in (page, 64) for step in (-1, 0, 1)]
    check(PagedAttention, *paged([(1, n) for n in lengths], 2, 1, page=page), max_query_len=1)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("quantised_q", [False, True])
def test_fp8_with_scales(per_head, quantised_q):
    q, *rest = paged([(1, 90), (35, 50)], fp8=True)
    scales = torch.rand(3, 2 if per_head else 1, device=DEVICE) + 0.5
    options = {"k_scale": scales[1], "v_scale": scales[2]}
    if quantised_q:
        q, options = q.to(FP8), {**options, "q_scale": scales[0], "out_dtype": q.dtype}
    check(PagedAttention, q, *rest, **options)


@pytest.mark.parametrize("config", [None, SPLIT])
def test_tokens_with_no_key_give_zeros(config):
    inputs = paged([(1, 0), (3, 1), (1, 40)], padding=3)
    out, lse = check(PagedAttention, *inputs, config=config)
    blind = [0, 1, 2, 5, 6, 7]
    assert not out[blind].any() and lse[blind].isneginf().all() and lse[3:5].isfinite().all()


def test_no_requests():
    q, k, v, table, starts, lengths = paged([(2, 2)])
    assert not ops.paged_attention(q, k, v, table, starts[:1], lengths[:0])[0].any()
    assert ops.paged_attention(q[:0], k, v, table, starts * 0, lengths)[0].shape == (0, 4, 64)


def test_blocks_that_have_left_the_window_are_not_read():
    q, k, v, table, starts, lengths = paged([(2, 100)])
    expected, _ = ops.paged_attention(q, k, v, table, starts, lengths, window=20)
    k[table[0, :4]] = v[table[0, :4]] = k[table[0, 4], :, :15] = v[table[0, 4], :, :15] = NAN
    table[0, :4] = -1
    assert torch.equal(ops.paged_attention(q, k, v, table, starts, lengths, window=20)[0], expected)


def test_a_wrong_max_query_len_costs_only_time():
    check(PagedAttention, *paged([(40, 60), (1, 5)]), max_query_len=1)


def test_more_requests_than_one_pass_of_the_schedule_takes():
    requests = [(0, 0)] * 300
    requests[3], requests[255], requests[256], requests[299] = (1, 9), (2, 70), (1, 5), (1, 40)
    check(PagedAttention, *paged(requests, 2, 1, v_dim=32), config=SPLIT)


def test_a_last_wave_is_split_beside_a_long_request():
    config = AttentionConfig(16, 16, programs=8, max_splits=8, min_tiles=2, merge_rows=2)
    check(PagedAttention, *paged([(1, 130), *[(1, 20)] * 8, (1, 600)], 2, 1), config=config)


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(seed):
    pick = random.Random(seed)
    queries = [pick.choice([0, 1, 1, 2, 5, 33]) for _ in range(pick.randint(1, 4))]
    requests = [(n, n + pick.randrange(90)) for n in queries]
    inputs = paged(requests, 4, pick.choice([1, 2, 4]), padding=pick.randrange(3))
    check(
        PagedAttention,
        *inputs,
        config=pick.choice([None, SPLIT]),
        **options_of(pick.choice(OPTIONS)),
    )


def test_into_a_given_output_with_any_strides():
    q, k, v, table, starts, lengths = paged([(1, 40), (2, 9)])
    out = torch.zeros_like(randn(3, 4, 128))
    spread = [x.long().repeat_interleave(2, -1)[..., ::2] for x in (table, starts, lengths)]
    ops.paged_attention_into(out[..., 64:], q, k, v, *spread, settled_tables=True)
    assert torch.equal(out[..., 64:], ops.paged_attention(q, k, v, table, starts, lengths)[0])
    assert not out[..., :64].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"key_lengths": indices([1, 2])}, "key_lengths needs 1 entries, not 2"),
        (lambda: {"query_starts": randn(2)}, "query_starts must be int32 or int64"),
        (lambda: {"block_table": indices([0])}, "a row for each of 1 requests"),
        (lambda: {"k_cache": randn(3, 2, 16, 64).half()}, "k_cache must be FP8 or q's"),
        (lambda: {"window": 0}, "window must be positive"),
        (lambda: {"v_scale": randn(3).float()}, "v_scale must be 1 or 2 float32 values"),
        (lambda: {"alibi_slopes": randn(3)}, "one value for each of 4 heads"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = ["q", "k_cache", "v_cache", "block_table", "query_starts", "key_lengths"]
    with pytest.raises(ValueError, match=f"fusion::paged_attention: .*{message}"):
        ops.paged_attention(**dict(zip(names, paged([(1, 5)]), strict=True)) | change())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
@pytest.mark.parametrize("slots", [[37, -1, 0, 15, 16], [5, 48], []])
def test_the_cache_write(dtype, slots):
    k, v = randn(5, 3, 144, scale=100).split((80, 64), -1)
    scales = [torch.rand(n, device=DEVICE) + 0.2 for n in (1, 3)] if dtype == FP8 else []
    before = randn(3, 16, 3, 144).to(dtype)
    caches = before.clone(), before.clone()
    ours, theirs = (cache.transpose(1, 2).split((80, 64), -1) for cache in caches)
    for _ in range(2):
        assert ops.write_kv_cache(k, v, *ours, indices(slots), *scales) is None
    WriteKVCache.bind(k, v, *theirs, indices(slots), *scales).reference()
    assert torch.equal(caches[0].float(), caches[1].float())
    changed = (caches[0].float() != before.float()).flatten(0, 1).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == sorted(s for s in slots if 0 <= s < 48)


def test_the_ops_compile_with_any_number_of_tokens():
    def step(q, k, v, k_cache, v_cache, slots, *tables):
        ops.write_kv_cache(k, v, k_cache, v_cache, slots)
        out = torch.empty_like(q)
        ops.paged_attention_into(out, q, k_cache, v_cache, *tables)
        return out + ops.paged_attention(q, k_cache, v_cache, *tables, window=4)[0]

    compiled = torch.compile(step, dynamic=True, fullgraph=True)
    for tokens in (3, 5):
        q, k_cache, v_cache, *tables = paged([(tokens, tokens), (0, 0)])
        new = *randn(2, tokens, 2, 64), k_cache.clone(), v_cache.clone()
        slots = tables[0][0, 0] * 16 + indices(range(tokens))
        ours = compiled(q, *new, slots, *tables)
        assert torch.equal(ours, step(q, *new[:2], k_cache, v_cache, slots, *tables))
