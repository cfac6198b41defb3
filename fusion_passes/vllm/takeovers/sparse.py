"""Our sparse attention and top-k in the layers that choose their keys, as DeepSeek-V3.2's do."""

from typing import Any

import torch
from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.mla.top_k import TopKPerRow
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.takeovers.latent_decodes import unsupported_latents
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo, replace

_BACKENDS = "vllm.v1.attention.backends.mla"
_METADATA = {
    "FlashMLASparseImpl.forward_mqa": f"{_BACKENDS}.flashmla_sparse:FlashMLASparseMetadata",
    "FlashAttnMLASparseImpl.forward_mqa": (
        f"{_BACKENDS}.flashattn_mla_sparse:FlashAttnMLASparseMetadata"
    ),
}
_PARAMETERS = "self, q, kv_c_and_k_pe_cache, attn_metadata, layer"
_ROWS = "raw_topk_indices, num_rows, stride0, stride1, topk_tokens"
_FIELDS = Fields(
    read="req_id_per_token block_table block_size",
    harmless="num_reqs max_query_len max_seq_len num_actual_tokens query_start_loc slot_mapping "
    "topk_tokens num_decodes num_prefills num_decode_tokens seq_lens prefill_max_seq_len prefill "
    "cp_kv_cache_interleave_size fp8_extra_metadata fp8_use_mixed_batch",
)
_PACKED = "fp8_ds_mla"


class Sparse(Takeover):
    def serves(self, layer: Any) -> bool:
        impl = getattr(layer, "impl", None)
        return hasattr(impl, "forward_mqa") and getattr(impl, "is_sparse", False)

    def unsupported(self, place: Place) -> str | None:
        impl, stored = place.layer.impl, place.layer.kv_cache_dtype
        metadata = _METADATA.get(known_name(method := type(impl).forward_mqa))
        if metadata is None or hasattr(impl, "index_group"):
            return (
                f"it does not know how this {type(impl).__name__} finds the keys that were chosen"
            )
        reason = unknown_signature(method, _PARAMETERS) or _FIELDS.unsupported(metadata)
        if reason := reason or replaced_method(impl, "forward_mqa"):
            return reason
        if stored not in ("auto", "bfloat16", "float16", _PACKED):
            return f"our kernel cannot read a cache of dtype {stored!r}"
        return unsupported_latents(place)

    def unprofitable(self, place: Place) -> str | None:
        return card_of(place.device).loses("mla_sparse", against=Baseline.VLLM_LAYER)

    def install(self, place: Place) -> Undo:
        return replace(place.layer.impl, "forward_mqa", _Forward(place.layer.impl))


class IndexerTopK(Sparse):
    """The indexer calls its top-k through vLLM's module of ops, so all layers share this one."""

    is_counted = False

    def serves(self, layer: Any) -> bool:
        return super().serves(layer) and isinstance(layer.impl.forward_mqa, _Forward)

    def unsupported(self, place: Place) -> str | None:
        from vllm import _custom_ops

        for name, (ours, parameters) in _TOP_K.items():
            theirs = getattr(_custom_ops, name)
            if theirs is not ours and (reason := unknown_signature(theirs, parameters)):
                return reason
        return None

    def install(self, place: Place) -> Undo:
        from vllm import _custom_ops

        undos = [replace(_custom_ops, name, ours) for name, (ours, _) in _TOP_K.items()]
        return lambda: [undo() for undo in undos]


class _Forward:
    """Takes the place of one backend object's `forward_mqa`."""

    def __init__(self, impl: Any) -> None:
        from vllm.v1.attention.backends.mla import sparse_utils

        self.theirs = impl.forward_mqa
        self.slots_of = sparse_utils.triton_convert_req_index_to_global_index

    def __call__(self, q: tuple[Tensor, Tensor], cache: Tensor, batch: Any, layer: Any) -> Any:
        if not _FIELDS.cover(batch):
            return self.theirs(q, cache, batch, layer)
        tokens = q[0].shape[0]
        chosen = layer.impl.topk_indices_buffer[:tokens]
        slots, counts = self.slots_of(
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


_TOP_K: dict[str, tuple[Any, str]] = {
    "top_k_per_row_prefill": (top_k_of_prefills, f"logits, cu_seqlen_ks, cu_seqlen_ke, {_ROWS}"),
    "top_k_per_row_decode": (top_k_of_decodes, f"logits, next_n, seq_lens, {_ROWS}"),
}
