"""The takeover of the decodes of a Mamba2 mixer, as in Nemotron-H."""

from typing import Any

from torch import Tensor

from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_passes.vllm.known import Fields, replaced_method, unknown_signature
from fusion_passes.vllm.takeovers.mixers import Core, MixerDecodes, Requests
from fusion_passes.vllm.takeovers.takeover import Place, Undo, replace

_METADATA = "vllm.v1.attention.backends.mamba2_attn:Mamba2AttentionMetadata"
# Left out are those for checkpoints and for ReplaySSM, which keep other states.
_FIELDS = Fields(
    read="num_prefills num_decode_tokens state_indices_tensor_d query_start_loc_d "
    "num_accepted_tokens",
    harmless="num_decodes num_reqs seq_lens "
    # For prefills.
    "num_prefill_tokens has_initial_states_p query_start_loc_p num_computed_tokens_p "
    "state_indices_tensor_p cu_chunk_seqlen_p last_chunk_indices_p nums_dict batch_ptr "
    "token_chunk_offset_ptr prep_initial_states chunk_size seq_idx_p "
    # For `mamba_cache_mode="all"`.
    "block_idx_last_scheduled_token block_idx_first_scheduled_token_p "
    "block_idx_last_computed_token block_idx_last_scheduled_token_prev_step",
)


class Mamba2Decodes(MixerDecodes):
    method = "MambaMixer2.conv_ssm_forward"
    prefills = "Mamba2's prefills and mixed batches keep vLLM's chunked kernels"

    def cell(self, layer: Any) -> tuple[int, int, int]:
        return layer.tped_dt_size, layer.head_dim, layer.ssm_state_size

    def unsupported(self, place: Place) -> str | None:
        layer = place.layer
        # A release without this setting caches prefixes as "align" does.
        if getattr(layer.cache_config, "mamba_cache_mode", "align") not in ("none", "align"):
            return 'prefix caching moves a state in a decode, unless mamba_cache_mode is "align"'
        if place.config.mamba_config.enable_stochastic_rounding:
            return "our kernel does not round the state stochastically"
        return (
            super().unsupported(place)
            or unknown_signature(type(layer).conv_ssm_forward, "self, projected_states, output")
            or _FIELDS.unsupported(_METADATA)
            or replaced_method(layer, "conv_ssm_forward")
        )

    def unprofitable(self, place: Place) -> str | None:
        if place.config.mamba_config.backend.name != "TRITON":
            return "it has been timed only against Mamba2's Triton backend"
        return super().unprofitable(place)

    def install(self, place: Place) -> Undo:
        layer = place.layer
        return replace(layer, "conv_ssm_forward", _Core(layer, layer.conv_ssm_forward))


class _Core(Core):
    def read(self, batch: Any) -> Requests | None:
        tokens, slots = batch.num_decode_tokens, batch.state_indices_tensor_d
        starts, accepted = batch.query_start_loc_d, batch.num_accepted_tokens
        if not tokens or not _FIELDS.cover(batch):
            return None
        if starts is None and accepted is None:
            return Requests(tokens, slots[:, 0]) if len(slots) == tokens else None
        if starts is None or accepted is None or not len(slots) == len(accepted) == len(starts) - 1:
            return None
        return Requests(tokens, slots, starts, accepted)

    def __call__(self, projected_states: Tensor, output: Tensor) -> None:
        if (requests := self.requests()) is None:
            self.theirs(projected_states=projected_states, output=output)
            return
        layer, tokens = self.layer, requests.tokens
        widths = [layer.tped_conv_size, layer.tped_dt_size]  # The gate may come before them.
        mixed, steps = projected_states[:tokens, -sum(widths) :].split(widths, 1)
        v, k, q = layer.split_hidden_states_B_C_fn(self.convolve(mixed, requests))
        q, k = (x.unflatten(1, (-1, layer.ssm_state_size)) for x in (q, k))
        out, v = (x.unflatten(1, (-1, layer.head_dim)) for x in (output[:tokens], v))
        GatedRecurrence.run_into(
            [out], q, k, v, steps, layer.kv_cache[1], "selective", None, layer.A, layer.dt_bias,
            layer.D, 1.0, None, False, False, 1.0, True, *requests.options(requests.slots),
        )  # fmt: skip
