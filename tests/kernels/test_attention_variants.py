"""A growing context, or a batch that was not captured, must find its kernels compiled."""

import pytest
import torch
from triton import knobs

from fusion_kernels.attention.config import AttentionSizes, attention_config
from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.ragged import PagedAttention, decode_variant
from fusion_kernels.cards.card import HOPPER
from tests.harness import indices
from tests.kernels.attention_cases import dense
from tests.kernels.helpers import check_op
from tests.kernels.variants import empty, variants


@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (8, 1), (2, 4), (40, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_growing_context_needs_no_new_kernel(batch, queries, masked):
    def at(keys):
        q, k, v = empty(batch, queries, 32, 128), *empty(2, batch, 8, keys, 128)
        mask = empty(batch, 1, queries, keys, dtype=torch.bool) if masked else None
        return variants(Attention.bind(q, k, v, mask))

    first = at(5)
    assert all(at(keys) == first for keys in (16, 65, 129, 256, 1025, 2048, 2049, 9000))


@pytest.mark.parametrize(("group", "kv_heads"), [(4, 8), (8, 1)])
def test_decodes_of_one_variant_run_the_same_kernels(group, kv_heads):
    seen = {}
    for requests in (1, 2, 8, 9, 16, 17, 31, 32, 33, 34, 44, 45, 66, 67, 127, 128, 133, 265, 600):
        for longest, tokens in ((1, requests), (4, requests + 3), (4, 4 * requests)):
            tables = ((requests, 9), (requests + 1,), (requests,))
            call = PagedAttention.bind(
                empty(tokens, group * kv_heads, 128), *empty(2, 4, kv_heads, 16, 128),
                *(empty(*shape, dtype=torch.int32) for shape in tables), max_query_len=longest,
            )  # fmt: skip
            sizes = AttentionSizes(longest * group, requests * kv_heads, 128, 2, paged=True)
            variant = decode_variant(attention_config(sizes, HOPPER), requests, kv_heads)
            assert seen.setdefault(variant, found := variants(call)) == found


@pytest.mark.gpu
def test_a_growing_context_compiles_nothing(monkeypatch):
    def check(keys):
        q, k, v = dense(1, 1, keys, 8, 2, 128)
        for mask in (None, indices(range(keys)).view(1, 1, 1, keys) != 2):
            check_op(Attention, q, k, v, mask)

    check(5)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **x: compiled.append(x))
    for keys in (16, 65, 129, 256, 1025, 2048, 2049, 9000):
        check(keys)
    assert not compiled
