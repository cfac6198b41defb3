"""Compiling, before the first request, the attention kernels that no captured batch needs.

Capturing CUDA graphs compiles only what their batches run. A larger batch, or drafts of uneven
lengths, would otherwise stall a request for seconds.
"""

from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusion_passes.vllm.takeovers.takeover import Place

_compiled: set[Hashable] = set()


def cache_of(place: Place) -> Tensor | None:
    """The layer's cache, if it is on a GPU. Nothing is compiled for any other device."""
    cache = getattr(place.layer, "kv_cache", None)
    return cache if isinstance(cache, Tensor) and cache.is_cuda and cache.numel() else None


def new_batches(
    place: Place, kind: Hashable, variant_of: Callable[[int, int], Hashable | None]
) -> Iterator[Any]:
    """The metadata of one decode batch with no keys for each variant, once for a kind of layer.

    `variant_of` takes the requests and the queries of each, and is `None` if vLLM keeps the batch.
    """
    most = place.config.scheduler_config.max_num_seqs, 1 + place.config.num_speculative_tokens
    if (key := (kind, most, place.device, place.force)) in _compiled:
        return
    seen: set[Hashable] = {None}
    for queries in range(1, most[1] + 1):
        for requests in range(1, most[0] + 1):
            if (variant := variant_of(requests, queries)) not in seen:
                seen.add(variant)
                yield _without_keys(requests, queries, place.device)
    _compiled.add(key)


def _without_keys(requests: int, queries: int, device: torch.device) -> Any:
    starts = torch.arange(requests + 1, dtype=torch.int32, device=device) * queries
    tables = {"block_table": starts.new_zeros(requests, 1), "seq_lens": starts.new_zeros(requests)}
    return SimpleNamespace(
        **tables, decode=SimpleNamespace(**tables), query_start_loc=starts, causal=True,
        num_actual_tokens=requests * queries, max_query_len=queries,
    )  # fmt: skip
