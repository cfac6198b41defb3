"""Our kernels for the router of a mixture of experts in vLLM: its linear layer and its top-k."""

from typing import Any

import torch
from torch import Tensor

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import MAX_WIDTH, RouterLinear
from fusion_kernels.runtime.op import FLOATS
from fusion_passes.vllm.hooks.workers import stand_in
from fusion_passes.vllm.known import is_replaced, known_name, replaced_method

_ROUTERS = ("FusedTopKRouter", "GroupedTopKRouter", "FusedTopKBiasRouter")
_LINEARS = ("ReplicatedLinear.forward", "GateLinear.forward")
_EXTRAS = ("_hash_indices_table", "bias_vl")
# Hopper's limits also serve a card on which the pass is forced.
_LINEAR_TOKENS = HOPPER.most_tokens("router_linear", against=Baseline.CUBLAS)
_ROUTING_TOKENS = HOPPER.most_tokens("moe_route", against=Baseline.VLLM_LAYER)


class Logits:
    """Takes the place of the `forward` of a router's linear layer."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.theirs = layer, layer.forward
        self.ready: Tensor | None = None
        """The next call's result, if it was computed together with the norm before the layer."""

    def __call__(self, x: Tensor) -> tuple[Tensor, None]:
        if (logits := self.ready) is not None:
            self.ready = None
            return logits, None
        if torch.compiler.is_compiling() or not self.pays(x):
            return self.theirs(x)
        return self.run(x, None, False, None, 0.0, 0.0)[0], None

    def pays(self, x: Tensor) -> bool:
        return x.dim() == 2 and x.shape[0] <= _LINEAR_TOKENS

    def run(self, x: Tensor, *norm: Any) -> list[Tensor]:
        layer = self.layer
        dtype = getattr(layer, "out_dtype", None) or layer.weight.dtype
        return RouterLinear.run(x, layer.weight, layer.bias, *norm, dtype, True)


class _Routing:
    """Takes the place of a router's `_compute_routing`, which each kind of router defines."""

    def __init__(self, router: Any, force: bool) -> None:
        from vllm.model_executor.layers.fused_moe.router import base_router

        self.router, self.theirs, self.force = router, router._compute_routing, force
        self.padding = getattr(base_router, "get_moe_padding_mask", lambda tokens: None)
        self.groups = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)

    def __call__(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if (tokens := router_logits.shape[0]) > _ROUTING_TOKENS and not self.force:
            return self.theirs(hidden_states, router_logits, indices_type, **options)
        dtype = torch.int64 if indices_type == torch.int64 else None  # vLLM casts to any other.
        return MoeRoute.run(router_logits, *self.settings(), self.padding(tokens), None, dtype)

    def settings(self) -> tuple[Any, ...]:
        router = self.router
        bias = getattr(router, "e_score_correction_bias", None)
        group_top = 1 if bias is None or self.groups[0] == 1 else 2
        scale = float(getattr(router, "routed_scaling_factor", 1.0))
        choice = router.top_k, router.scoring_func, router.renormalize
        return *choice, bias, *self.groups, group_top, scale, 1e-20


def route(runner: Any, force: bool) -> str | None:
    """Stand in for as much of the layer's router as we can. Returns why not for its top-k."""
    gate, router, experts = runner.gate, runner.router, runner.moe_config.num_logical_experts
    if gate is not None and not isinstance(gate.forward, Logits) and _is_plain(gate):
        stand_in(gate, "forward", Logits(gate))
    if known_name(type(router)) not in _ROUTERS:
        return f"it does not know how a {type(router).__name__} chooses experts"
    if reason := replaced_method(router, "_compute_routing"):
        return reason
    if any(getattr(router, name, None) is not None for name in _EXTRAS):
        return "the choice of experts depends on the tokens' ids"
    if getattr(router, "num_fused_shared_experts", 0):
        return "the router also chooses the shared experts"
    if isinstance(router._compute_routing, _Routing):
        return None
    routing = _Routing(router, force)
    if routing.groups[0] >= experts:
        return "the groups have one expert each"
    try:
        MoeRoute.bind(torch.empty(0, experts), *routing.settings()).check()
    except ValueError as error:
        return f"fusion::moe_route: {error}"
    stand_in(router, "_compute_routing", routing)
    return None


def _is_plain(gate: Any) -> bool:
    if known_name(type(gate).forward) not in _LINEARS or is_replaced(gate, "forward"):
        return False
    if type(gate.quant_method).__name__ != "UnquantizedLinearMethod" or gate.skip_bias_add:
        return False
    if is_replaced(gate.quant_method, "apply"):
        return False
    return gate.return_bias and gate.weight.dtype in FLOATS and gate.weight.shape[1] <= MAX_WIDTH
