"""The `linear_attention` pass in vLLM, whose op of that name hides a whole layer from the graph.

Between that layer's projections we launch three kernels, for any mix of requests: the norm and RoPE
on q and k, lightning attention, and the gated norm.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_kernels.linear_attention.lightning import MAX_HEAD_DIM, LightningAttention
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_passes.vllm.known import Fields, known_name, replaced_method, unknown_signature
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo, replace

_METADATA = "vllm.v1.attention.backends.linear_attn:BailingLinearAttentionMetadata"
# Left out are `num_accepted_tokens` and `checkpoint`, which keep several states for a request.
_FIELDS = Fields(
    read="num_prefills num_prefill_tokens num_decode_tokens query_start_loc seq_lens "
    "state_indices_tensor",
    harmless="num_decodes state_indices_tensor_d state_indices_tensor_p",
)


class Lightning(Takeover):
    def serves(self, layer: Any) -> bool:
        return getattr(getattr(layer, "mamba_type", None), "name", None) == "LINEAR"

    def unsupported(self, place: Place) -> str | None:
        layer, method = place.layer, getattr(type(place.layer), "_forward", None)
        if known_name(method) != "BailingMoELinearAttention._forward":
            return f"it does not know what {type(layer).__name__} computes"
        rope = type(layer.rotary_emb)
        if (
            layer.linear_rope
            and known_name(rope.forward_native) != "RotaryEmbedding.forward_native"
        ):
            return f"it does not know how {rope.__name__} rotates"
        if layer.head_dim > MAX_HEAD_DIM:
            return f"its heads are above {MAX_HEAD_DIM} channels"
        skipped = [layer.g_norm, *[layer.rotary_emb] * bool(layer.linear_rope)]
        skipped += [layer.query_layernorm, layer.key_layernorm] if layer.use_qk_norm else []
        reasons = [
            unknown_signature(method, "self, hidden_states, output, positions"),
            _FIELDS.unsupported(_METADATA),
            replaced_method(layer, "_forward"),
            *(replaced_method(x, "forward") for x in skipped),
        ]
        return next(filter(None, reasons), None)

    def unprofitable(self, place: Place) -> str | None:
        problem = Problem(dtype=place.config.model_config.dtype, widths=(place.layer.head_dim,))
        card = card_of(place.device)
        return card.loses("lightning_attention", problem, against=Baseline.VLLM_LAYER)

    def install(self, place: Place) -> Undo:
        return replace(place.layer, "_forward", _Forward(place.layer, place.device))


class _Forward:
    """Takes the place of one layer's `_forward`."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        from vllm.forward_context import get_forward_context

        self.context = get_forward_context
        self.layer, self.theirs = layer, layer._forward
        self.slopes = layer.tp_slope.flatten().to(device)
        self.angles = layer.rotary_emb.cos_sin_cache.chunk(2, -1)

    def __call__(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        layer, batches = self.layer, self.context().attn_metadata
        batch = batches.get(layer.prefix) if isinstance(batches, dict) else None
        if batch is None or not _FIELDS.cover(batch):
            self.theirs(hidden_states=hidden_states, output=output, positions=positions)
            return
        tokens = batch.num_prefill_tokens + batch.num_decode_tokens
        slots = batch.state_indices_tensor
        x, requests = hidden_states[:tokens], slots.shape[0]
        qkv, gate = layer.query_key_value(x)[0], layer.g_proj(x)[0]
        is_decode = not batch.num_prefills and tokens == requests
        # With SiLU inside it, the prefill kernel takes about twice as long.
        can_fold = is_decode and not (layer.use_qk_norm or layer.linear_rope)
        folds_silu = layer.linear_silu and can_fold
        if layer.linear_silu and not folds_silu:
            qkv = F.silu(qkv)
        q, k, v = qkv.view(tokens, 3, layer.tp_heads, layer.head_dim).unbind(1)
        out = LightningAttention.run(
            *self._norm_and_rotate(q, k, positions[:tokens]), v, self.slopes, layer.kv_cache[0],
            slots, None if is_decode else batch.query_start_loc[: requests + 1],
            batch.seq_lens[:requests], layer.scaling if layer.linear_scale else 1.0, folds_silu,
        )  # fmt: skip
        norm = layer.g_norm
        out = GatedRmsNorm.run(
            out.flatten(1), gate, norm.weight, "sigmoid", norm.eps, 0.0, norm.group_size
        )
        output[:tokens] = layer.dense(out)[0]

    def _norm_and_rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        layer, gains = self.layer, (None, None)
        if layer.use_qk_norm:
            gains = layer.query_layernorm.weight, layer.key_layernorm.weight
        if layer.linear_rope:
            rope, norm = layer.rotary_emb, "head" if layer.use_qk_norm else "none"
            return QKNormRope.run(
                q, k, *self.angles, positions, *gains, None, None, norm, layer.rms_norm_eps, 0.0,
                rope.rotary_dim, not rope.is_neox_style,
            )  # fmt: skip
        if layer.use_qk_norm:
            q = F.rms_norm(q, (layer.head_dim,), gains[0], layer.rms_norm_eps)
            k = F.rms_norm(k, (layer.head_dim,), gains[1], layer.rms_norm_eps)
        return q, k
