"""The `moe` pass in vLLM, whose op hides the router's linear layer, the routing and the experts.

Each of the three is taken over by itself, so a layer whose experts stay with vLLM is still routed
by us. The experts are reached as an out-of-tree `RoutedExperts`. Where vLLM has one kernel for
gpt-oss's routing and experts, those two are taken together.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.moe.config import unsorted_tokens
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.four_bit_experts import HUMMING, MARLIN, SWIZZLED, FourBitExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_passes.vllm.known import known_name, replaced_method, unknown_signature
from fusion_passes.vllm.paged_attention import lacks_fp8
from fusion_passes.vllm.takeovers import expert_layouts, four_bit_experts
from fusion_passes.vllm.takeovers.takeover import Place, Stage, Takeover, Undo, replace

# They hand their arguments to the layer's kernel and do nothing else.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "Fp8PerTensorOnlineMoEMethod",
    "Fp8PerBlockOnlineMoEMethod",
    "Fp8PtpcOnlineMoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
)
# The layer's method that we replace, with its parameters and those that later releases append.
_MODULAR = (
    "forward_modular",
    "self, x, topk_weights, topk_ids, shared_experts, shared_experts_input",
)
_MONOLITHIC = "forward_monolithic", "self, x, router_logits, input_ids", "x_scale"
_BASELINES = {MARLIN: Baseline.MARLIN, HUMMING: Baseline.HUMMING, SWIZZLED: Baseline.VLLM_LAYER}


class ExpertsClass(Takeover):
    """Has vLLM build our subclass of `RoutedExperts`, unless it has been given one."""

    stage = Stage.NO_MODEL

    def unsupported(self, place: Place) -> str | None:
        return None

    def install(self, place: Place) -> Undo:
        from vllm.model_executor.custom_op import op_registry_oot
        from vllm.model_executor.layers.fused_moe import routed_experts

        stock: Any = routed_experts.RoutedExperts
        if stock.__name__ in op_registry_oot:
            return lambda: None

        class RoutedExperts(stock):
            fused: "_Forward | None" = None

            def forward_modular(self, *args: Any, **kwargs: Any) -> Tensor:
                return (self.fused or super().forward_modular)(*args, **kwargs)

        stock.register_oot(RoutedExperts)
        RoutedExperts.name = stock.name
        return lambda: op_registry_oot.pop(stock.__name__, None)


class MoePart(Takeover):
    """What holds for each of the three parts. Their layer is vLLM's runner of the mixture."""

    stage = Stage.LOADED

    def serves(self, layer: Any) -> bool:
        return getattr(layer, "routed_experts", None) is not None

    def unsupported(self, place: Place) -> str | None:
        if place.config.lora_config is not None:
            return "LoRA adapters may act on the router and the experts"
        layer = place.layer.routed_experts
        if (method := layer.quant_method).is_monolithic and not four_bit_experts.routes_too(layer):
            hint = '; moe_backend="triton" parts them' * (known_name(type(method)) in _METHODS)
            return f"vLLM has one kernel for this layer's routing and experts{hint}"
        return None

    def unprofitable(self, place: Place) -> str | None:
        problem = _problem(place.layer.routed_experts)
        return card_of(place.device).loses("moe_experts", problem, against=Baseline.VLLM_LAYER)


def _problem(experts: Any) -> Problem:
    sizes = experts.moe_config
    widths = sizes.hidden_dim, sizes.intermediate_size_per_partition
    return Problem(Count(1), sizes.in_dtype, widths)


class Experts(MoePart):
    def unsupported(self, place: Place) -> str | None:
        layer = place.layer.routed_experts
        if reason := super().unsupported(place) or _unsupported(layer, place.device):
            return reason
        if four_bit_experts.is_known(layer):
            return four_bit_experts.unsupported(layer) or self._unvouched(place)
        if (options := expert_layouts.options_of(layer)) is None:
            kernel = type(layer.quant_method.moe_kernel.fused_experts).__name__
            return f'the weights are laid out for {kernel}; moe_backend="triton" leaves them to us'
        return _Forward(layer, options).invalid()

    def _unvouched(self, place: Place) -> str | None:
        """The check compiles kernels, so it comes last."""
        from vllm.forward_context import set_forward_context

        ours = _FourBitForward.of(place.layer.routed_experts)
        if reason := ours.invalid() or (None if place.force else self.unprofitable(place)):
            return reason
        with set_forward_context(None, place.config):  # Humming's experts read it.
            return four_bit_experts.disagreement(ours.layer, ours, ours.theirs)

    def unprofitable(self, place: Place) -> str | None:
        if not four_bit_experts.is_known(layer := place.layer.routed_experts):
            return super().unprofitable(place)
        problem, against = _FourBitForward.of(layer).question()
        return card_of(place.device).loses("four_bit_experts", problem, against=against)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        return above(_forward_for(place).most_tokens, requests * queries, "the experts")

    def install(self, place: Place) -> Undo:
        layer, ours = place.layer.routed_experts, _forward_for(place)
        # vLLM does not look for an out-of-tree class where a model has a subclass of its own.
        is_ours = type(layer).__module__ == __name__ and ours.name == _MODULAR[0]
        return replace(layer, "fused" if is_ours else ours.name, ours)


def above(most: float, tokens: int, part: str) -> str | None:
    return f"vLLM keeps {part} above {most} tokens" if tokens > most else None


def _forward_for(place: Place) -> "_Forward":
    layer = place.layer.routed_experts
    ours: _Forward
    if four_bit_experts.is_known(layer):
        ours = _FourBitForward.of(layer)
    else:
        ours = _Forward(layer, expert_layouts.options_of(layer) or ())
    if not place.force:
        (problem, against), name = ours.question(), ours.op.schema.partition("(")[0]
        ours.most_tokens = card_of(place.device).most_tokens(name, problem, against=against)
    return ours


class _Forward:
    """Computes one layer's `forward_modular`."""

    op: type[MoeExperts | FourBitExperts] = MoeExperts
    name = _MODULAR[0]

    def __init__(self, layer: Any, options: tuple[Any, ...] = ()) -> None:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

        self.layer, self.options, self.most_tokens = layer, options, math.inf
        self.theirs = functools.partial(getattr(RoutedExperts, self.name), layer)

    def __call__(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if x.shape[0] <= self.most_tokens:
            return self.op.run(x, topk_ids, topk_weights, *self.arguments())
        return self.theirs(x, topk_weights, topk_ids, *args, **kwargs)

    def arguments(self) -> tuple[Any, ...]:
        """Read at each call, because reloading weights replaces them."""
        layer = self.layer
        stored = layer.quant_method.moe_quant_config
        scales = stored.w1_scale, stored.w2_scale
        if scales[0] is not None:
            scales = (*(x if x.dim() == 3 else x.view(len(x), -1, 1) for x in scales),)
        biases = stored.w1_bias, stored.w2_bias
        return layer.w13_weight, layer.w2_weight, *scales, *biases, *self.options

    def empty_call(self) -> Any:
        sizes, method = self.layer.moe_config, self.layer.quant_method
        device = self.layer.w2_weight.device
        x = torch.empty(0, sizes.hidden_dim, dtype=sizes.in_dtype, device=device)
        weights = x.new_empty(0, sizes.experts_per_token)
        ids = weights.to(method.topk_indices_dtype or torch.int32)
        return self.op.bind(x, ids, weights, *self.arguments())

    def invalid(self) -> str | None:
        try:
            self.empty_call().validate()
        except ValueError as error:
            return str(error)
        return None

    def question(self) -> tuple[Problem, Baseline]:
        """What a card is asked about the op."""
        layer, unsorted = self.layer, unsorted_tokens(self.empty_call().sizes)
        is_triton = expert_layouts.kernel_name(layer) == expert_layouts.TRITON
        problem = _problem(layer)._replace(
            fp8=layer.w2_weight.itemsize == 1, unsorted_tokens=unsorted
        )
        return problem, Baseline.VLLM_LAYER if is_triton else Baseline.FLASHINFER


class _FourBitForward(_Forward):
    op = FourBitExperts

    @staticmethod
    def of(layer: Any) -> "_FourBitForward":
        return (_RoutedForward if four_bit_experts.routes_too(layer) else _FourBitForward)(layer)

    def arguments(self) -> tuple[Any, ...]:
        return four_bit_experts.arguments(self.layer)

    def question(self) -> tuple[Problem, Baseline]:
        call = self.empty_call()
        facts = {"scales": call.both[0].kind, "unsorted_tokens": unsorted_tokens(call.sizes)}
        return _problem(self.layer)._replace(**facts), _BASELINES[call.packing]


class _RoutedForward(_FourBitForward):
    """Computes one layer's `forward_monolithic`."""

    name = _MONOLITHIC[0]

    def __call__(self, x: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        layer = self.layer
        # A sink is where vLLM's kernel records the choices, for those who ask to see them.
        is_plain = kwargs.get("x_scale") is None and getattr(layer, "routing_sink", None) is None
        if x.shape[0] > self.most_tokens or not is_plain:
            return self.theirs(x, router_logits, *args, **kwargs)
        kernel = layer.quant_method.moe_kernel.fused_experts
        weights, ids = MoeRoute.run(router_logits, kernel.topk, "softmax", kernel.renormalize)
        return super().__call__(x, weights, ids)


def _unsupported(layer: Any, device: torch.device) -> str | None:
    """What no choice of `moe_backend` would change."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    layer._ensure_moe_quant_config_init()
    kind, method = type(layer), layer.quant_method
    name, *parameters = _MONOLITHIC if method.is_monolithic else _MODULAR
    is_stock = known_name(getattr(kind, name)) == f"RoutedExperts.{name}"
    if not is_stock and kind.__module__ != __name__:
        return f"it does not know what {kind.__module__}.{kind.__name__} computes"
    if reason := unknown_signature(getattr(RoutedExperts, name), *parameters):
        return reason
    is_four_bit = four_bit_experts.is_known(layer)
    if known_name(type(method)) not in _METHODS and not is_four_bit:
        return f"it does not know how a {type(method).__name__} keeps its experts"
    if (kernel := method.moe_kernel) is None:
        return "the platform computes the experts in its own way"
    experts = kernel.fused_experts
    for owner, *names in (
        (layer, name),
        (method, "apply", "apply_monolithic", "forward"),
        (kernel, "apply", "apply_monolithic"),
        (experts, "apply", "activation"),
    ):
        if reason := replaced_method(owner, *names):
            return reason
    if layer.activation.value not in expert_layouts.ACTIVATIONS:
        return f"our experts have no {layer.activation.value} activation"
    if layer.expert_map is not None or "NoDPEP" not in type(kernel.prepare_finalize).__name__:
        return "our experts have no expert or data parallelism"
    if layer.apply_router_weight_on_input:
        return "the router's weights apply to the experts' input"
    is_deferred = getattr(layer.moe_config, "use_deferred_moe_finalize", False)
    is_deferred = is_deferred or getattr(experts, "defer_finalize", False)
    if is_deferred or getattr(experts, "post_gemm2_hook", None) is not None:
        return "the model needs each expert's result before the sum"
    is_fp8 = known_name(type(method)) != _METHODS[0] and not is_four_bit
    return lacks_fp8(device) if is_fp8 else None
