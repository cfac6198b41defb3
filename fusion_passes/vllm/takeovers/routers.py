"""Our kernels for the router of a mixture of experts in vLLM: its linear layer and its top-k."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.cards.card import most_tokens_on_hopper
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import MAX_WIDTH, RouterLinear
from fusion_kernels.runtime.op import FLOATS
from fusion_passes.vllm import known
from fusion_passes.vllm.takeovers.experts import MoePart, above
from fusion_passes.vllm.takeovers.four_bit_experts import routes_too
from fusion_passes.vllm.takeovers.takeover import Place, Undo, replace

_ROUTERS = ("FusedTopKRouter", "GroupedTopKRouter", "FusedTopKBiasRouter")
_LINEARS = ("ReplicatedLinear.forward", "GateLinear.forward")
_PARAMETERS = "self, hidden_states, router_logits, indices_type, input_ids"
# A router that has any other attribute set stays. Some are modules, with those of any module.
_SETTINGS = {
    *("top_k", "renormalize", "scoring_func", "e_score_correction_bias", "routed_scaling_factor"),
    *("num_expert_group", "topk_group", "global_num_experts", "skip_padding"),
    *("capture_fn", "eplb_state", "_routing_replay_out", "_compute_routing"),  # Applied around it.
    *("shared_expert_weight", "image_sentinel_lo"),  # Read only beside one of `_REASONS`.
    *vars(torch.nn.Module()),
}
_REASONS = {
    "_hash_indices_table": "the choice of experts depends on the tokens' ids",
    "bias_vl": "the choice of experts depends on the tokens' ids",
    "num_fused_shared_experts": "the router also chooses the shared experts",
}
# Hopper's limits also serve a card on which the pass is forced.
_LINEAR_TOKENS = most_tokens_on_hopper("router_linear", against=Baseline.CUBLAS)
_ROUTING_TOKENS = most_tokens_on_hopper("moe_route", against=Baseline.VLLM_LAYER)


class Gate(MoePart):
    """The router's linear layer, where vLLM's op holds it."""

    is_counted = False

    def serves(self, layer: Any) -> bool:
        gate = getattr(layer, "gate", None)
        method = type(getattr(gate, "quant_method", None)).__name__
        return super().serves(layer) and method == "UnquantizedLinearMethod"

    def unsupported(self, place: Place) -> str | None:
        return super().unsupported(place) or _unsupported_gate(place.layer, place.device)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        return above(_LINEAR_TOKENS, requests * queries, "the router's linear layer")

    def install(self, place: Place) -> Undo:
        return replace(place.layer.gate, "forward", Logits(place.layer.gate))


class Routing(MoePart):
    def serves(self, layer: Any) -> bool:
        return super().serves(layer) and not routes_too(layer.routed_experts)

    def unsupported(self, place: Place) -> str | None:
        return super().unsupported(place) or _unsupported_router(place.layer, place.device)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        return None if place.force else above(_ROUTING_TOKENS, requests * queries, "the routing")

    def install(self, place: Place) -> Undo:
        router = place.layer.router
        return replace(router, "_compute_routing", _TopK(router, place.force))


class Logits:
    """Takes the place of the `forward` of a router's linear layer."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.theirs = layer, layer.forward

    def __call__(self, x: Tensor) -> tuple[Tensor, None]:
        if torch.compiler.is_compiling() or not self.pays(x):
            return self.theirs(x)
        return self.run(x, None, False, None, 0.0, 0.0)[0], None

    def pays(self, x: Tensor) -> bool:
        return x.dim() == 2 and x.shape[0] <= _LINEAR_TOKENS

    def run(self, x: Tensor, *norm: Any) -> list[Tensor]:
        layer = self.layer
        dtype = getattr(layer, "out_dtype", None) or layer.weight.dtype
        return RouterLinear.run(x, layer.weight, layer.bias, *norm, dtype, True)


class _WithoutGate:
    """A view of a runner that has no linear layer, and so uses the logits that it is given."""

    gate = None

    def __init__(self, runner: Any) -> None:
        self.runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner, name)


def can_skip_gate(runner: Any) -> bool:
    is_stock = _has_stock_forward(runner.__class__) and not known.is_replaced(
        runner, "_forward_impl"
    )
    return is_stock and not runner._fse_fuse_gate


def after_gate(runner: Any, x: Tensor, logits: Tensor, *rest: Any) -> Any:
    """The runner's `_forward_impl`, for logits that were computed together with the norm."""
    return type(runner)._forward_impl(_WithoutGate(runner), x, logits, *rest)


@functools.cache
def _has_stock_forward(kind: Any) -> bool:
    return known.known_name(kind._forward_impl) == "MoERunner._forward_impl"


class _TopK:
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


@torch.no_grad()
def _unsupported_router(runner: Any, device: torch.device) -> str | None:
    router, kind, sizes = runner.router, type(runner.router), runner.moe_config
    if known.known_name(kind) not in _ROUTERS:
        return f"it does not know how a {kind.__name__} chooses experts"
    reason = known.unknown_signature(kind._compute_routing, _PARAMETERS)
    if reason := reason or known.replaced_method(router, "_compute_routing"):
        return reason
    parts = (getattr(router, name, {}) for name in ("_parameters", "_buffers", "_modules"))
    for name, value in [*vars(router).items(), *(item for x in parts for item in x.items())]:
        is_set = value != 0 if isinstance(value, int) else value is not None
        if is_set and name not in _SETTINGS:
            return _REASONS.get(name, f"it does not know the {name} of this {kind.__name__}")
    ours, experts = _TopK(router, False), sizes.num_logical_experts
    if ours.groups[0] >= experts:
        return "the groups have one expert each"
    logits = known.sample(16, experts, device=device)
    try:
        (call := MoeRoute.bind(logits, *ours.settings())).check()
    except ValueError as error:
        return f"fusion::moe_route: {error}"
    if call.bias is not None and not _is_loaded(call.bias, device):
        return None

    def shares(weights: Tensor, ids: Tensor) -> Tensor:
        is_chosen = ids[..., None] == torch.arange(experts, device=device)
        return (is_chosen * weights[..., None]).sum(1)

    x = logits.new_zeros(len(logits), sizes.hidden_dim, dtype=sizes.in_dtype)
    expected = shares(*call.reference())
    if known.differs(lambda: shares(*kind._compute_routing(router, x, logits, None)), expected):
        return f"on a random input, this {kind.__name__} routes otherwise than our kernel"
    return None


@torch.no_grad()
def _unsupported_gate(runner: Any, device: torch.device) -> str | None:
    gate, kind, weight = runner.gate, type(runner.gate), runner.gate.weight
    if known.known_name(kind.forward) not in _LINEARS or gate.skip_bias_add or not gate.return_bias:
        return f"it does not know what the router's {kind.__name__} computes"
    if reason := (
        known.unknown_signature(kind.forward, "self, x")
        or known.replaced_method(gate, "forward")
        or known.replaced_method(gate.quant_method, "apply")
    ):
        return reason
    if weight.dtype not in FLOATS or weight.shape[1] > MAX_WIDTH:
        return f"our router takes floats of 16 or 32 bits, in up to {MAX_WIDTH} channels"
    if not _is_loaded(weight, device):
        return None
    # For fewer tokens, vLLM would compile kernels that it then never needs.
    x = known.sample(65, weight.shape[1], device=device).to(runner.moe_config.in_dtype)
    expected = F.linear(x.float(), weight.float(), None if gate.bias is None else gate.bias.float())
    if known.differs(lambda: kind.forward(gate, x)[0], expected):
        return f"on a random input, the router's {kind.__name__} is not a plain linear layer"
    return None


def _is_loaded(weight: Tensor, device: torch.device) -> bool:
    """An offloaded weight has no values to compare with."""
    return weight.device.type == device.type and bool(weight.isfinite().all())
