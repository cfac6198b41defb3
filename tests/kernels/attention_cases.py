"""Inputs for the attention ops. Whatever a call must not read holds NaN or a wild index."""

import itertools

import torch

from fusion_kernels.runtime.launch import cdiv
from fusion_kernels.runtime.op import FP8
from tests.harness import DEVICE, indices, randn

NAN = float("nan")


def starts(lengths):
    return indices([0, *itertools.accumulate(lengths)], torch.int32)


def paged(requests, heads=4, kv_heads=2, dim=64, page=16, dtype=torch.bfloat16, **options):
    """The arguments of `paged_attention` for `requests` of (queries, keys), in shuffled blocks."""
    queries, keys = zip(*requests, strict=True)
    used = [cdiv(length, page) for length in keys]
    blocks = torch.randperm(sum(used) + 2).tolist()
    v_dim = options.get("v_dim", dim)
    cache = torch.full((len(blocks), page, kv_heads, dim + v_dim), NAN, dtype=dtype, device=DEVICE)
    table = torch.full((len(requests), max(used) + 1), 2**30, dtype=torch.int32)
    for row, length in enumerate(keys):
        own = [blocks.pop() for _ in range(used[row])]
        table[row, : len(own)] = torch.tensor(own)
        slots = (indices(own)[:, None] * page + indices(range(page))).flatten()[:length]
        cache.flatten(0, 1)[slots] = randn(length, kv_heads, dim + v_dim, dtype=dtype)
    cache = cache.to(FP8) if options.get("fp8") else cache
    k_cache, v_cache = cache.transpose(1, 2).split((dim, v_dim), -1)
    q = randn(sum(queries) + options.get("padding", 0), heads, dim, dtype=dtype, scale=2)
    return q, k_cache, v_cache, table.to(DEVICE), starts(queries), indices(keys, torch.int32)


def packed(requests, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16):
    """The arguments of `varlen_attention` for `requests` of (queries, keys)."""
    queries, keys = zip(*requests, strict=True)
    k, v = randn(sum(keys) + 3, 2, kv_heads, dim, dtype=dtype).unbind(1)
    k[-3:] = v[-3:] = NAN
    return (
        randn(sum(queries), heads, dim, dtype=dtype, scale=2),
        k,
        v,
        starts(queries),
        starts(keys),
    )


def dense(batch, length, keys, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16):
    k, v = randn(2, batch, kv_heads, keys, dim, dtype=dtype)
    return randn(batch, length, heads, dim, dtype=dtype, scale=2), k, v


def causal_mask(length, keys, used, padding=(0,), window=None):
    """For the last `length` of `used` positions, with `padding[i]` slots hidden on the left."""
    key, position = indices(range(keys)), indices(range(used - length, used))[:, None]
    seen = (key <= position) & (key > position - (window or keys + 1))
    return seen & (key >= indices(padding)[:, None, None, None])


def additive(mask, dtype=torch.bfloat16, hidden=None):
    hidden = torch.finfo(dtype).min if hidden is None else hidden
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, hidden)
