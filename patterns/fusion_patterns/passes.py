"""The table of passes. Reading it imports neither PyTorch nor any kernel."""

import pkgutil
from collections.abc import Collection
from typing import Any

NEEDS: dict[str, tuple[str, ...]] = {
    "qk_norm_rope": (),
    "rope_kv_cache": ("qk_norm_rope",),
    "add_rms_norm": (),
    "gated_activation": (),
    "fused_linear": ("add_rms_norm", "gated_activation"),
    "attention": (),
    "norm_quant": ("add_rms_norm", "quantize"),
    "activation_quant": ("gated_activation", "quantize"),
    "quant_matmul": (
        "add_rms_norm", "gated_activation", "quantize", "norm_quant", "activation_quant",
    ),
    "mla": (),
    "linear_attention": (),
    "moe": ("add_rms_norm",),
    "sampling": (),
}  # fmt: skip
"""Each pass, and the steps whose ops it is built from. Those run for it even when not selected."""

PASS_NAMES = tuple(NEEDS)

# In the order in which they run: each may absorb the ops before it. Those for one kind of model
# go first, since the general ones would take their parts.
_RULES = (
    "sampling:DrawPattern",
    "sampling:ArgmaxPattern",
    "mla.rope:MlaRopePattern",
    "mla.cache:MlaCachePattern",
    "mla.attention:MlaAttentionPattern",
    "linear_attention.step:LightningStepPattern",
    "linear_attention.short_conv:ShortConvPattern",
    "linear_attention.recurrence:RecurrencePattern",
    "linear_attention.unread:UnreadMixer",
    "linear_attention.gated_norm:GatedNormPattern",
    "linear_attention.gate_first:GateFirstNormPattern",
    "linear_attention.gated_norm:MeanSquarePattern",
    "moe.routing:RoutingPattern",
    "moe.experts:ExpertsPattern",
    "qk_norm_rope:QKNormRopeFusionPattern",
    "rope_kv_cache:RopeKVCacheFusionPattern",
    "add_rms_norm:AddRMSNormFusionPattern",
    "moe.router:RouterLinearPattern",
    "gated_activation:GatedActivationFusionPattern",
    "attention:OneHeadAttentionPattern",
    "fused_linear:FusedLinearPattern",
    "attention:AttentionFusionPattern",
    "linear_neighbours:NormBeforeLinearPattern",
    "linear_neighbours:NormBeforeAddPattern",
    "linear_neighbours:ActivationAfterLinearPattern",
    "linear_neighbours:ScaleAfterLinearPattern",
    "norm_quant:NormQuantFusionPattern",
    "activation_quant:ActivationQuantFusionPattern",
    "activation_quant:AttentionQuantPattern",
    "quant_matmul:QuantMatmulPattern",
    "linear_neighbours:ActivationAfterQuantisedPattern",
    "linear_neighbours:ScaleAfterQuantisedPattern",
)


def rules() -> list[Any]:
    return [pkgutil.resolve_name(f"fusion_patterns.rules.{each}")() for each in _RULES]


def reporters(selected: Collection[str]) -> dict[str, str]:
    """Each step that must run, and the selected pass under which its near misses are reported."""
    needed = {part for name in selected for part in NEEDS.get(name, ())}
    wholes = [name for name in reversed(NEEDS) if name in selected and name not in needed]
    found = {part: name for name in wholes for part in NEEDS[name]}
    return found | {name: name for name in selected}
