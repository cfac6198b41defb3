"""vLLM's 4-bit experts in the terms of `four_bit_experts`, and the check that vouches for them.

A packing is vLLM's private matter and may change with any release. So a layer is taken only if both
sides agree on one of its kind.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusion_kernels.moe.four_bit_experts import HUMMING, MARLIN, SWIZZLED, FourBitExperts
from fusion_kernels.quant.four_bit import SIGN_MAGNITUDE, Stored
from fusion_passes.vllm.known import known_name, sample
from fusion_passes.vllm.takeovers.expert_layouts import gate_options, kernel_name
from fusion_passes.vllm.takeovers.takeover import DamagedModel
from fusion_patterns.idioms.quant import humming
from fusion_patterns.idioms.quant.packing_check import randomise

# They hand their arguments to the layer's kernel and do nothing else.
_METHODS = (
    "AutoAWQMoEMethod",
    "AutoGPTQMoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "CompressedTensorsWNA16MarlinMoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "GptOssMxfp4MoEMethod",
    "Mxfp4MoEMethod",
    "PackedMxfp4MoEMethod",
)
_ROUTING_TOO = "OAITritonMxfp4ExpertsMonolithic"
_PACKINGS = {
    "MarlinExperts": MARLIN,
    "HummingIndexedExperts": HUMMING,
    "HummingGroupedExperts": HUMMING,
    _ROUTING_TOO: SWIZZLED,
}
_SIZES = (1, 2, 4, 8)
"""Of the check's tokens. Biases show in the first one's result, and clamps in the last one's."""
_TOLERANCE = 0.03
"""Of each token's result. vLLM rounds each weight and each product to 16 bits, and we do not."""
_parsed = functools.cache(json.loads)
outcomes: dict[tuple[Any, ...], str | None] = {}
"""Of the check, for each kind of layer."""


def is_known(layer: Any) -> bool:
    method = layer.quant_method
    return known_name(type(method)) in _METHODS and getattr(method, "moe_kernel", None) is not None


def routes_too(layer: Any) -> bool:
    """Whether the layer's kernel is one whose routing we take over together with its experts."""
    return is_known(layer) and kernel_name(layer) == _ROUTING_TOO


def unsupported(layer: Any) -> str | None:
    stored, kernel = (
        layer.quant_method.moe_quant_config,
        layer.quant_method.moe_kernel.fused_experts,
    )
    is_rounded = getattr(kernel, "input_dtype", None) is not None
    if is_rounded or getattr(kernel, "emulate_mxfp8_activations", False):
        return "the experts' activations are quantised too"
    if kernel_name(layer) not in _PACKINGS:
        name = type(kernel).__name__
        return (
            f'the weights are laid out for {name}; moe_backend="marlin" has a layout that we read'
        )
    if _PACKINGS[kernel_name(layer)] == HUMMING:
        return _unsupported_in_humming(stored)
    if not (stored.use_int4_w4a16 or stored.use_mxfp4_w4a16 or stored.use_nvfp4_w4a16):
        return "the experts are packed for Marlin, and are not INT4 or FP4"
    orders = (getattr(kernel, f"{name}_g_idx_sort_indices", None) for name in ("w13", "w2"))
    if any(order is not None and order.numel() for order in orders):
        return "each expert reorders its activations"
    return None


def _unsupported_in_humming(stored: Any) -> str | None:
    hint = '; moe_backend="marlin" has a layout that we read'
    if not hasattr(stored, "w1_humming_config"):
        return f"the weights are packed for an older Humming than we read{hint}"
    if max(stored.w1_hadamard_block_size or 1, stored.w2_hadamard_block_size or 1) > 1:
        return "the experts' activations go through a Hadamard transform"
    for config in _humming_configs(stored):
        if reason := humming.unsupported(config):
            return reason
        if config["pad_shape_n"] or config["pad_shape_k"]:
            return f"Humming has padded each expert{hint}"
    return None


def _humming_configs(stored: Any) -> list[dict[str, Any]]:
    return [_parsed(each.to_str()) for each in (stored.w1_humming_config, stored.w2_humming_config)]


def arguments(layer: Any) -> tuple[Any, ...]:
    """Those of `four_bit_experts` from `packing` on."""
    packing = _PACKINGS[kernel_name(layer)]
    tensors = [[x if torch.is_tensor(x) else x.data for x in pair] for pair in _holders(layer)]
    if packing == SWIZZLED:
        tensors[:2] = ([each.mT for each in pair] for pair in tensors[:2])
    configs = _humming_configs(layer.quant_method.moe_quant_config) if packing == HUMMING else []
    signs = (humming.TYPES[each["b_dtype"]] == SIGN_MAGNITUDE for each in configs)
    return packing, *tensors, *gate_options(layer), *signs


def _holders(layer: Any) -> list[list[Any]]:
    """The very objects whose `data` vLLM's kernel reads, in the op's five lists.

    For triton_kernels these are its wrappers, in which it replaces the tensor at each call.
    """
    stored, weights = layer.quant_method.moe_quant_config, [layer.w13_weight, layer.w2_weight]
    if routes_too(layer):
        if hasattr(layer, "w13_weight_triton"):  # Later releases keep the wrappers apart.
            weights = [layer.w13_weight_triton, layer.w2_weight_triton]
        scales = [each.weight_scale for each in (stored.w1_precision, stored.w2_precision)]
        weights, scales = ([each.storage for each in pair] for pair in (weights, scales))
    else:
        scales = [stored.w1_scale, stored.w2_scale]
    pairs = (
        (stored.w1_zp, stored.w2_zp),
        (stored.g1_alphas, stored.g2_alphas),
        (stored.w1_bias, stored.w2_bias),
    )
    return [weights, scales, *([x for x in pair if x is not None] for pair in pairs)]


def disagreement(
    layer: Any, ours: Callable[..., Tensor], theirs: Callable[..., Tensor]
) -> str | None:
    """Why the two ways to compute the layer are not known to agree."""
    given, sizes, name = arguments(layer), layer.moe_config, kernel_name(layer)
    layouts = (
        (x.shape, x.dtype, x.device) if torch.is_tensor(x) else x for x in tree_leaves(given)
    )
    kind = type(layer.quant_method), name, sizes.in_dtype, sizes.experts_per_token, *layouts
    if kind not in outcomes:
        outcomes[kind] = _check(layer, _isolated(ours), _isolated(theirs))
    return outcomes[kind]


def _check(layer: Any, ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> str | None:
    name, inputs, before = kernel_name(layer), _random_inputs(layer), None
    try:
        before = theirs(*inputs)  # Whatever it keeps from its first call must be real.
        with _random_experts(layer, inputs[0]):
            agrees = bool((_errors(ours(*inputs), theirs(*inputs)) < _TOLERANCE).all())
        reason = f"on random weights, {name} gives other results than our reading of them does"
    except Exception as error:
        problem = f"{type(error).__name__}: " + str(error).partition("\n")[0][:120]
        agrees, reason = False, f"checking the experts against {name} raised {problem}"
    if before is not None:
        _require_unchanged(name, lambda: theirs(*inputs), before)
    return None if agrees else reason


def _require_unchanged(name: str, result: Callable[[], Tensor], before: Tensor) -> None:
    """A kernel that has kept only an address reads freed memory, and may give NaN or fail."""
    damage = DamagedModel(
        f"{name} has kept the random weights of fusion-passes' start-up check, so the model "
        'would give wrong results. Start again with "-moe" among the passes.'
    )
    size = before.norm(dim=1)
    try:
        is_same = (result() - before).norm(dim=1) <= _TOLERANCE * size
    except Exception as error:
        raise damage from error
    if not (is_same | ~size.isfinite()).all():  # A dummy checkpoint may give NaN anyway.
        raise damage


def _isolated(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """vLLM's kernels may write over their input, or return a workspace."""
    return torch.inference_mode()(lambda *inputs: forward(*map(torch.clone, inputs)).double())


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def _random_inputs(layer: Any) -> tuple[Tensor, ...]:
    sizes, weight = layer.moe_config, _holders(layer)[0][0].data
    x = sample(len(_SIZES), sizes.hidden_dim, device=weight.device)
    x = (x * x.new_tensor(_SIZES)[:, None]).to(sizes.in_dtype)
    ranks = sample(len(x), len(weight), device=weight.device).argsort()
    logits = (ranks / -4).to(x.dtype)  # None of the best ties with another.
    best, ids = logits.float().topk(sizes.experts_per_token)
    chosen = best.softmax(1), ids.to(layer.quant_method.topk_indices_dtype or torch.int32)
    return (x, logits) if routes_too(layer) else (x, *chosen)


@contextlib.contextmanager
def _random_experts(layer: Any, x: Tensor) -> Iterator[None]:
    """Point the layer at random weights for a while.

    Its own would not do: a dummy checkpoint's are all alike, and so agree in any layout. Nor may
    they be overwritten, since another engine could share their memory.
    """
    generator = torch.Generator(x.device).manual_seed(0)  # The global one must not move.
    with contextlib.ExitStack() as restoring:
        for holder in itertools.chain(*_holders(layer)):
            restoring.callback(setattr, holder, "data", holder.data)
            holder.data = torch.empty_like(holder.data)
        for each in FourBitExperts.bind(x, None, None, *arguments(layer)).both:
            stored = Stored(each.weight, each.scales, each.zeros, None, each.factors)
            randomise(stored, each.bias, each.format, each.shape[1], generator)
        yield
