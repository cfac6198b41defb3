"""Our sparse attention and top-k in the layers that choose their keys, as DeepSeek-V3.2's do."""

from typing import Any

import torch
from torch import Tensor

from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.mla.top_k import TopKPerRow
from fusion_passes.vllm.hooks.workers import stand_in
from fusion_passes.vllm.known import known_name, replaced_method

_KNOWN = ("FlashMLASparseImpl.forward_mqa", "FlashAttnMLASparseImpl.forward_mqa")
_PACKED = "fp8_ds_mla"


def obstacle(layer: Any) -> str | None:
    impl = layer.impl
    if known_name(type(impl).forward_mqa) not in _KNOWN or hasattr(impl, "index_group"):
        return f"it does not know how this {type(impl).__name__} finds the keys that were chosen"
    if impl.forward_mqa is not _attend and (reason := replaced_method(impl, "forward_mqa")):
        return reason
    if layer.kv_cache_dtype not in ("auto", "bfloat16", "float16", _PACKED):
        return f"our kernel cannot read a cache of dtype {layer.kv_cache_dtype!r}"
    return None


def route(layer: Any) -> None:
    from vllm import _custom_ops

    stand_in(layer.impl, "forward_mqa", _attend)
    stand_in(_custom_ops, "top_k_per_row_prefill", top_k_of_prefills)
    stand_in(_custom_ops, "top_k_per_row_decode", top_k_of_decodes)


def _attend(q: tuple[Tensor, Tensor], cache: Tensor, batch: Any, layer: Any) -> tuple[Tensor, None]:
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

    tokens = q[0].shape[0]
    chosen = layer.impl.topk_indices_buffer[:tokens]
    slots, counts = triton_convert_req_index_to_global_index(
        batch.req_id_per_token[:tokens], batch.block_table, chosen, BLOCK_SIZE=batch.block_size,
        NUM_TOPK_TOKENS=chosen.shape[1], return_valid_counts=True,
    )  # fmt: skip
    cache = cache.view(torch.uint8) if layer.kv_cache_dtype == _PACKED else cache
    return MlaSparse.run(*q, cache, slots, layer.impl.scale, counts, None)[0], None


def top_k_of_prefills(
    scores: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int, _: int, __: int, k: int
) -> None:
    out[:rows, :k] = TopKPerRow.run(scores[:rows], k, starts[:rows], ends[:rows])


def top_k_of_decodes(
    scores: Tensor, queries: int, lengths: Tensor, out: Tensor, rows: int, _: int, __: int, k: int
) -> None:
    """`lengths` has an entry for each row, or one for the last of each request's `queries` rows."""
    if lengths.dim() == 1 and queries > 1:
        lengths = lengths[:, None] + torch.arange(1 - queries, 1, device=lengths.device)
    out[:rows, :k] = TopKPerRow.run(scores[:rows], k, None, lengths.flatten()[:rows])
