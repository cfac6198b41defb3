"""The `linear_attention` pass for hybrid models, whose mixers hide in an opaque op of vLLM.

A gated delta net's decode batches, with or without drafts, take our convolution and recurrence.
The states keep vLLM's layout, so any other batch can stay with vLLM.
"""

from typing import Any

from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_kernels.linear_attention.lightning import MAX_HEAD_DIM
from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_kernels.linear_attention.short_conv import MAX_COLUMNS, ShortConv
from fusion_kernels.runtime.op import FLOATS
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo, replace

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
_FIRST_SLOT = 1
"""vLLM pads a batch with slot 0, which no request owns."""
_L2_EPS = 1e-6
_PREFILLS = "a delta net's prefills and mixed batches keep vLLM's chunked kernels"


def _kind(layer: Any) -> str | None:
    return getattr(getattr(layer, "mamba_type", None), "name", None)


def _is_qwens(layer: Any) -> bool:
    method = getattr(type(layer), "_forward_core", None)
    return known_name(method) == "QwenGatedDeltaNetAttention._forward_core"


def _conv_state(layer: Any) -> Tensor:
    """As [slots, channels, columns]."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT


class UnfusedMixers(Takeover):
    """Takes nothing. It names what stays inside a mixer's op."""

    def serves(self, layer: Any) -> bool:
        return _kind(layer) not in (None, "LINEAR")

    def unsupported(self, place: Place) -> str:
        if _is_qwens(place.layer):
            return _PREFILLS
        name = type(place.layer).__name__
        return f"{name} hides its convolution and state in an op of vLLM's, which has no takeover"

    def install(self, place: Place) -> Undo:
        return lambda: None


class DeltaNetDecodes(Takeover):
    def serves(self, layer: Any) -> bool:
        return _is_qwens(layer)

    def unsupported(self, place: Place) -> str | None:
        layer = place.layer
        if known_name(layer._forward_method) != "QwenGatedDeltaNetAttention.forward_cuda":
            return "on this platform the delta net decodes in another op"
        if getattr(layer, "use_replayssm", False) or len(layer.kv_cache) != 2:
            return "the delta net keeps more than its two states, as with ReplaySSM"
        if layer.activation not in ("silu", "swish"):
            return f"the convolution's activation is {layer.activation}, not SiLU"
        if max(layer.head_k_dim, layer.head_v_dim) > MAX_HEAD_DIM:
            return f"its heads are above {MAX_HEAD_DIM} channels"
        if _conv_state(layer).shape[2] > MAX_COLUMNS:
            return f"the convolution's state has more than {MAX_COLUMNS} columns"
        if any(state.dtype not in FLOATS for state in layer.kv_cache):
            return "its states are not in float32 or 16 bits"
        cell = (len(layer.A_log), layer.head_v_dim, layer.head_k_dim)
        if layer.kv_cache[1].shape[1:] != cell:
            return "its state is not [slots, heads, v's size, k's size]"
        reasons = [
            unknown_signature(type(layer)._forward_core, "self, mixed_qkv, b, a, core_attn_out"),
            _FIELDS.unsupported(_METADATA),
            replaced_method(layer, "_forward_core", "_forward_core_decode_non_spec"),
        ]
        return next(filter(None, reasons), None)

    def unprofitable(self, place: Place) -> str | None:
        widths = place.layer.head_k_dim, place.layer.head_v_dim
        problem = Problem(dtype=place.config.model_config.dtype, widths=widths)
        return card_of(place.device).loses("gated_recurrence", problem, against=Baseline.VLLM_LAYER)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        return _PREFILLS if queries > 1 + place.config.num_speculative_tokens else None

    def install(self, place: Place) -> Undo:
        return replace(place.layer, "_forward_core", _Core(place.layer))


def _requests(batch: Any) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
    """The slots, `query_starts` and `accepted`, if all requests are decodes of one kind."""
    if batch is None or batch.num_prefills or not _FIELDS.cover(batch):
        return None
    if batch.spec_sequence_masks is None:
        slots = batch.non_spec_state_indices_tensor[: batch.num_actual_tokens]
        return (slots, None, None) if len(slots) == batch.num_actual_tokens else None
    if batch.num_decodes:
        return None
    count = batch.num_spec_decodes
    starts, accepted = batch.spec_query_start_loc[: count + 1], batch.num_accepted_tokens[:count]
    return batch.spec_state_indices_tensor[:count], starts, accepted


class _Core:
    """Takes the place of one layer's `_forward_core`."""

    def __init__(self, layer: Any) -> None:
        from vllm.forward_context import get_forward_context

        self.context = get_forward_context
        self.layer, self.theirs = layer, layer._forward_core

    def __call__(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        layer, batches = self.layer, self.context().attn_metadata
        batch: Any = batches.get(layer.prefix) if isinstance(batches, dict) else None
        if (requests := _requests(batch)) is None:
            self.theirs(mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out)
            return
        (slots, starts, accepted), tokens = requests, batch.num_actual_tokens
        weight, history = layer.conv1d.weight[:, 0], _conv_state(layer)
        if accepted is None:  # The other columns are room for drafts.
            history = history[..., : weight.shape[1] - 1]
        mixed = ShortConv.run(
            mixed_qkv[:tokens], weight, history, layer.conv1d.bias, True,
            slots if accepted is None else slots[:, 0], starts, None, accepted, _FIRST_SLOT,
        )  # fmt: skip
        keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
        q, k, v = mixed.split([keys, keys, values], 1)
        q, k = (x.unflatten(1, (-1, layer.head_k_dim)) for x in (q, k))
        GatedRecurrence.run_into(
            [core_attn_out[:tokens]], q, k, v.unflatten(1, (-1, layer.head_v_dim)), a[:tokens],
            layer.kv_cache[1], "delta", b[:tokens], layer.A_log, layer.dt_bias, None,
            layer.head_k_dim**-0.5, _L2_EPS, True, True, getattr(layer, "beta_scale", 1.0), True,
            slots, starts, None, accepted, _FIRST_SLOT,
        )  # fmt: skip
