"""Calling our paged attention with what vLLM hands an attention backend."""

from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.ragged import PagedAttentionInto
from fusion_kernels.cards.card import card_of
from fusion_kernels.runtime.op import FP8

PLAIN_CACHES = ("auto", "float16", "bfloat16")
FP8_CACHES = () if torch.version.hip else ("fp8", "fp8_e4m3")


def lacks_fp8(device: torch.device) -> str | None:
    """Why our kernels cannot touch FP8 there. vLLM's own CUDA kernels convert it in software."""
    card = card_of(device)
    return None if card.has_fp8 else f"our kernels have no FP8 on {card.arch}"


def open_cache(layer: Any, cache: Tensor, widths: tuple[int, int]) -> tuple[Any, ...]:
    """The k and v caches, then their scales. vLLM's is [blocks, heads, slots, k then v]."""
    scales = None, None
    if layer.kv_cache_dtype in FP8_CACHES:
        cache, scales = cache.view(FP8), (layer._k_scale, layer._v_scale)
    return *cache.split_with_sizes(widths, 3), *scales


def window_of(impl: Any, metadata: Any) -> int | None:
    behind = (getattr(metadata, "sliding_window", None) or impl.sliding_window)[0]
    return None if behind < 0 else behind + 1


def attend(
    layer: Any,
    q: Tensor,
    cache: Tensor,
    metadata: Any,
    out: Tensor,
    slopes: Tensor | None,
    longest: int,
    out_scale: Tensor | None,
) -> None:
    impl, tokens, lengths = layer.impl, metadata.num_actual_tokens, metadata.seq_lens
    if tokens != q.shape[0]:
        q, out = q[:tokens], out[:tokens]
    if lengths.shape[0] >= metadata.query_start_loc.shape[0]:
        lengths = lengths[: metadata.query_start_loc.shape[0] - 1]
    k, v, k_scale, v_scale = open_cache(layer, cache, (q.shape[2], out.shape[2]))
    q_scale = layer._q_scale if q.dtype == FP8 else None
    # The tables are settled: vLLM fills them before the step, whose first kernel does not use PDL.
    PagedAttentionInto.run(
        out, q, k, v, metadata.block_table, metadata.query_start_loc, lengths, impl.scale,
        metadata.causal, window_of(impl, metadata), impl.logits_soft_cap or None, slopes,
        impl.sinks, max(longest, 1), False, q_scale, k_scale, v_scale, True, out_scale,
    )  # fmt: skip
