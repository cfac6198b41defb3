"""How vLLM's kernels for experts keep their weights, in the terms of `moe_experts`."""

from typing import Any

import torch

from fusion_kernels.gate.gated_activation import Gate
from fusion_kernels.moe.experts import gate_and_up
from fusion_passes.vllm.known import known_name

TRITON = "TritonExperts"
_CUTLASS, _CUTE_DSL = "FlashInferExperts", "FlashInferCuteDSLSm90Experts"
_CUTE_DSL_RUN = 32
_PLAIN_GATES = ("silu", "gelu", "gelu_tanh")
_INTERLEAVED = "swigluoai"
ACTIVATIONS = (*_PLAIN_GATES, _INTERLEAVED, "swigluoai_uninterleave")


def kernel_name(layer: Any) -> str:
    return known_name(type(layer.quant_method.moe_kernel.fused_experts))


def options_of(layer: Any) -> tuple[Any, ...] | None:
    """The arguments of `moe_experts` from `activation` on, if we can read the layer's weights."""
    name, method, kind = layer.activation.value, layer.quant_method, kernel_name(layer)
    if kind == TRITON:
        return *gate_options(layer), 0
    if known_name(type(method)) != "UnquantizedFusedMoEMethod" or layer.moe_config.has_bias:
        return None
    if kind == _CUTE_DSL:
        gate, run = _gate_of(name, method.moe_kernel.fused_experts), _CUTE_DSL_RUN
    elif kind == _CUTLASS and name in _PLAIN_GATES:
        limit = method.moe_quant_config.gemm1_clamp_limit if name == "silu" else None
        gate, run = Gate(name, limit, 1.0, 0.0), layer.w2_weight.shape[-1]
    else:
        return None
    return (*gate, False, run) if _puts_up_first(layer, run) else None


def gate_options(layer: Any) -> tuple[Any, ...]:
    """From `activation` to `interleaved`, for a kernel that keeps the rows in their order."""
    name = layer.activation.value
    return *_gate_of(name, layer.quant_method.moe_kernel.fused_experts), name == _INTERLEAVED


def _gate_of(name: str, kernel: Any) -> Gate:
    if name == _INTERLEAVED:
        return Gate("silu", 7.0, 1.702, 1.0)
    if (given := getattr(kernel, "activation_config", None)) is not None:
        limit, alpha, offset = given.clamp_limit, given.alpha, given.beta
    else:
        limit, alpha, offset = kernel.gemm1_clamp_limit, kernel.gemm1_alpha, kernel.gemm1_beta
    if name in _PLAIN_GATES:
        return Gate(name, limit if name == "silu" else None, 1.0, 0.0)
    return Gate("silu", limit, alpha, offset)


def _puts_up_first(layer: Any, run: int) -> bool:
    """Have vLLM repack numbered weights as it did the layer's, and see where each has gone.

    No shape shows the layout, so a release that changed it would otherwise go unnoticed.
    """
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    sizes, inner = layer.moe_config, layer.w2_weight.shape[-1]
    numbers = torch.arange(1, 1 + 2 * 2 * inner * 64, dtype=torch.float32, device="cpu")
    gate_up, down = numbers.view(2, 2 * inner, 64), numbers[: 2 * 64 * inner].view(2, 64, inner)
    try:
        packed, packed_down = unquantized.convert_to_unquantized_kernel_format(
            layer.quant_method.unquantized_backend, sizes, gate_up.clone(), down.clone()
        )
        found = *gate_and_up(packed, False, run), packed_down.mT
    except (TypeError, ValueError, RuntimeError):
        return False
    loaded = *gate_and_up(gate_up, layer.activation.value == _INTERLEAVED, 0), down.mT
    used = sizes.intermediate_size_per_partition_unpadded  # vLLM clears the rows after these.
    return all(torch.equal(a[:, :used], b[:, :used]) for a, b in zip(found, loaded, strict=True))
