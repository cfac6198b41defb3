"""The `linear_attention` pass in vLLM, whose op of that name hides a whole layer from the graph.

Between that layer's projections we launch three kernels, for any mix of requests: the norm and RoPE
on q and k, lightning attention, and the gated norm.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_kernels.linear_attention.lightning import MAX_HEAD_DIM, LightningAttention
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_passes.report import Report, Skip
from fusion_passes.vllm.hooks.workers import stand_in
from fusion_passes.vllm.known import known_name, replaced_method

_KNOWN = "BailingMoELinearAttention._forward"
# A batch that has either of these keeps more than one state for a request.
_EXTRAS = ("num_accepted_tokens", "checkpoint")


class _Router:
    """Takes the place of one layer's `_forward`."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        self.layer, self.theirs = layer, layer._forward
        self.slopes = layer.tp_slope.flatten().to(device)
        self.angles = layer.rotary_emb.cos_sin_cache.chunk(2, -1)

    def __call__(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        layer, batches = self.layer, get_forward_context().attn_metadata
        batch = batches.get(layer.prefix) if isinstance(batches, dict) else None
        if batch is None or any(getattr(batch, name, None) is not None for name in _EXTRAS):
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


def route_lightning(config: Any, device: torch.device, force: bool) -> Report:
    """Count the layers of linear attention that now call our kernels."""
    report = Report()
    for name, layer in config.compilation_config.static_forward_context.items():
        if getattr(getattr(layer, "mamba_type", None), "name", None) != "LINEAR":
            continue
        if reason := _obstacle(layer) or (not force and _objection(layer, config, device)):
            report.skipped.append(Skip("linear_attention", reason, name))
            continue
        if not isinstance(layer._forward, _Router):
            stand_in(layer, "_forward", _Router(layer, device))
        report.counts["linear_attention"] += 1
    return report


def _obstacle(layer: Any) -> str | None:
    if known_name(getattr(type(layer), "_forward", None)) != _KNOWN:
        return f"it does not know what {type(layer).__name__} computes"
    rope = type(layer.rotary_emb)
    if layer.linear_rope and known_name(rope.forward_native) != "RotaryEmbedding.forward_native":
        return f"it does not know how {rope.__name__} rotates"
    if layer.head_dim > MAX_HEAD_DIM:
        return f"its heads are above {MAX_HEAD_DIM} channels"
    skipped = [layer.g_norm, *[layer.rotary_emb] * bool(layer.linear_rope)]
    skipped += [layer.query_layernorm, layer.key_layernorm] if layer.use_qk_norm else []
    reasons = [
        replaced_method(layer, "_forward"),
        *(replaced_method(x, "forward") for x in skipped),
    ]
    return next(filter(None, reasons), None)


def _objection(layer: Any, config: Any, device: torch.device) -> str | None:
    problem = Problem(dtype=config.model_config.dtype, widths=(layer.head_dim,))
    return card_of(device).loses("lightning_attention", problem, against=Baseline.VLLM_LAYER)
