"""The takeover of the decodes of Qwen's gated delta net."""

from typing import Any

from torch import Tensor

from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.takeovers.mixers import Core, MixerDecodes, Requests
from fusion_passes.vllm.takeovers.takeover import Place, Undo, replace

_METADATA = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata"
# Left out are those for checkpoints and for ReplaySSM, which keep other states.
_FIELDS = Fields(
    read="num_prefills num_decodes num_spec_decodes num_actual_tokens spec_sequence_masks "
    "spec_query_start_loc spec_state_indices_tensor non_spec_state_indices_tensor "
    "num_accepted_tokens",
    harmless="num_prefill_tokens num_decode_tokens num_spec_decode_tokens has_initial_state "
    "non_spec_query_start_loc spec_sequence_masks_cpu spec_token_indx non_spec_token_indx "
    "uniform_spec_sequence_length chunk_indices chunk_offsets prefill_query_start_loc "
    "prefill_state_indices prefill_has_initial_state nums_dict batch_ptr token_chunk_offset_ptr "
    "non_spec_query_lens_cpu",
)
_L2_EPS = 1e-6
CUDA_FORWARD = "QwenGatedDeltaNetAttention.forward_cuda"


class DeltaNetDecodes(MixerDecodes):
    method = "QwenGatedDeltaNetAttention._forward_core"
    prefills = "a delta net's prefills and mixed batches keep vLLM's chunked kernels"

    def cell(self, layer: Any) -> tuple[int, int, int]:
        return len(layer.A_log), layer.head_v_dim, layer.head_k_dim

    def unsupported(self, place: Place) -> str | None:
        layer = place.layer
        if known_name(layer._forward_method) not in (CUDA_FORWARD, "packed_forward"):
            return "on this platform the delta net decodes in another op"
        return (
            super().unsupported(place)
            or unknown_signature(type(layer)._forward_core, "self, mixed_qkv, b, a, core_attn_out")
            or _FIELDS.unsupported(_METADATA)
            or replaced_method(layer, "_forward_core", "_forward_core_decode_non_spec")
        )

    def install(self, place: Place) -> Undo:
        layer = place.layer
        return replace(layer, "_forward_core", DeltaNetCore(layer, layer._forward_core))


class DeltaNetCore(Core):
    def read(self, batch: Any) -> Requests | None:
        if not _FIELDS.cover(batch):
            return None
        tokens, count = batch.num_actual_tokens, batch.num_spec_decodes
        if batch.spec_sequence_masks is None:
            slots = batch.non_spec_state_indices_tensor[:tokens]
            return Requests(tokens, slots) if len(slots) == tokens else None
        if batch.num_decodes:
            return None
        slots, starts = batch.spec_state_indices_tensor, batch.spec_query_start_loc
        accepted = batch.num_accepted_tokens[:count]
        return Requests(tokens, slots[:count], starts[: count + 1], accepted)

    def __call__(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if (requests := self.requests()) is None:
            self.theirs(mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out)
            return
        layer, tokens = self.layer, requests.tokens
        keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
        q, k, v = self.convolve(mixed_qkv, requests).split([keys, keys, values], 1)
        q, k = (x.unflatten(1, (-1, layer.head_k_dim)) for x in (q, k))
        GatedRecurrence.run_into(
            [core_attn_out[:tokens]], q, k, v.unflatten(1, (-1, layer.head_v_dim)), a[:tokens],
            layer.kv_cache[1], "delta", b[:tokens], layer.A_log, layer.dt_bias, None,
            layer.head_k_dim**-0.5, _L2_EPS, True, True, getattr(layer, "beta_scale", 1.0), True,
            *requests.options(requests.slots),
        )  # fmt: skip
