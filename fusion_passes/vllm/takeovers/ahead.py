"""Compiling, before the first request, the attention kernels that no captured batch needs.

They are chosen by the number of requests and by the longest draft, which the steps of
`hooks/warm_up.py` cannot set.
"""

import contextlib
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.runtime import side_by_side
from fusion_passes.vllm.takeovers.takeover import Place

_compiled: set[Hashable] = set()


def cache_of(place: Place) -> Tensor | None:
    """The layer's cache, if it is on a GPU. Nothing is compiled for any other device."""
    cache = getattr(place.layer, "kv_cache", None)
    return cache if isinstance(cache, Tensor) and cache.is_cuda and cache.numel() else None


def decode_each(
    place: Place,
    kind: Hashable,
    variant_of: Callable[[int, int], Hashable | None],
    decode: Callable[[Any], Any],
) -> None:
    """Decode one batch with no keys for each variant, once for a kind of layer.

    `variant_of` takes the requests and the queries of each, and is `None` if vLLM keeps the batch.
    """
    most = place.config.scheduler_config.max_num_seqs, 1 + place.config.num_speculative_tokens
    if (key := (kind, most, place.device, place.force)) in _compiled:
        return
    sizes: dict[Hashable, tuple[int, int]] = {}
    for queries in range(1, most[1] + 1):
        for requests in range(1, most[0] + 1):
            if (variant := variant_of(requests, queries)) is not None:
                sizes.setdefault(variant, (requests, queries))
    batches = [_without_keys(*each, place.device) for each in sizes.values()]
    for context in (side_by_side.compiling(), contextlib.nullcontext()):
        with context:
            for batch in batches:
                decode(batch)
    _compiled.add(key)


def _without_keys(requests: int, queries: int, device: torch.device) -> Any:
    starts = torch.arange(requests + 1, dtype=torch.int32, device=device) * queries
    tables = {"block_table": starts.new_zeros(requests, 1), "seq_lens": starts.new_zeros(requests)}
    return SimpleNamespace(
        **tables, decode=SimpleNamespace(**tables), query_start_loc=starts, causal=True,
        num_actual_tokens=requests * queries, max_query_len=queries,
    )  # fmt: skip
