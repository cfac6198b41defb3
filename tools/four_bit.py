"""The 4-bit checkpoint formats: their configs, and a linear layer's tensors in each."""

from typing import Any

import torch
from torch import Tensor

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_TENSOR_SCALE = 1024.0
"""NVFP4's. It is the same for all layers, because vLLM keeps one for q, k and v."""


def _gptq(reordered: bool) -> dict[str, Any]:
    # Without the list, vLLM looks for quantised layers in the files, and dummy weights have none.
    modules = {"modules_in_block_to_quantize": ["_proj"]}
    sizes = {"bits": 4, "group_size": 128, "sym": True}
    return {"quant_method": "gptq", **sizes, "desc_act": reordered, **modules}


def _compressed_tensors(packing: str, group: int, **more: Any) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{packing}pack-quantized",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights | {"group_size": group} | more}
        },
        "ignore": ["lm_head", "re:.*in_proj_[ab]$", "re:.*visual.*"],
    }


FORMATS: dict[str, dict[str, Any]] = {
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "GPTQ": _gptq(reordered=False),
    "GPTQ act-order": _gptq(reordered=True),
    "W4A16": _compressed_tensors("", 128, type="int"),
    "W4A16 by 32": _compressed_tensors("", 32, type="int"),
    "NVFP4": _compressed_tensors("nvfp4-", 16, strategy="tensor_group"),
    "MXFP4": _compressed_tensors("mxfp4-", 32),
    "MXFP4 experts": {"quant_method": "mxfp4"},  # gpt-oss's, which `packed_experts` writes.
}


def packed(weight: Tensor, name: str) -> tuple[dict[str, Tensor], Tensor]:
    """A layer's tensors by their names in a checkpoint, and the weight that they stand for."""
    config = FORMATS[name]
    group = config.get("group_size") or config["config_groups"]["group_0"]["weights"]["group_size"]
    if "FP4" in name:
        return _floats(weight.float().unflatten(1, (-1, group)), name)
    # Siblings read the same input, so a real checkpoint orders their columns alike too.
    order = torch.arange(weight.shape[1])
    if config.get("desc_act"):
        order = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
    places = order.argsort().to(weight.device)
    groups = weight.float()[:, order].unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = (high - low) / 15 if name == "AWQ" else high.maximum(-low) / 7.5
    fractions, exponents = scales.frexp()  # With 4 bits of it, each weight is exact in bfloat16.
    scales = ((16 * fractions).ceil() / 16).ldexp(exponents)
    zeros = (-low / scales).round().clamp(0, 15) if name == "AWQ" else torch.full_like(scales, 8)
    steps = ((groups / scales).round() + zeros).clamp(0, 15)
    steps, meant = (x.flatten(1)[:, places] for x in (steps, (steps - zeros) * scales))
    scales, zeros = scales[..., 0].to(weight.dtype), zeros[..., 0]
    if name == "AWQ":
        words = {"qweight": _words(steps.T, _AWQ_ORDER), "qzeros": _words(zeros.T, _AWQ_ORDER)}
        return {**words, "scales": scales.T}, meant
    if "GPTQ" in name:
        words = {"qweight": _words(steps).T, "qzeros": _words(zeros.T - 1)}
        return {**words, "scales": scales.T, "g_idx": (places // group).int()}, meant
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _words(steps), "weight_scale": scales, "weight_shape": shape}, meant


def packed_experts(weights: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The same for gpt-oss's `[experts, inputs, outputs]`, by the endings of their names."""
    tensors, meant = packed(weights.mT.flatten(0, 1), "MXFP4")
    blocks, scales = tensors["weight_packed"].unflatten(1, (-1, 16)), tensors["weight_scale"]
    blocks, scales, meant = (x.unflatten(0, (len(weights), -1)) for x in (blocks, scales, meant))
    return {"_blocks": blocks, "_scales": scales}, meant.mT


def _floats(groups: Tensor, name: str) -> tuple[dict[str, Tensor], Tensor]:
    scales = groups.abs().amax(2, keepdim=True) / _FP4[-1]
    if name == "NVFP4":
        stored = (scales * _TENSOR_SCALE).clamp(2**-6, 448).to(torch.float8_e4m3fn)
        scales = stored.float() / _TENSOR_SCALE
        tensors = {"weight_global_scale": torch.tensor([_TENSOR_SCALE])}
    else:
        scales = (exponents := scales.log2().ceil()).exp2()
        stored, tensors = (exponents + 127).to(torch.uint8), {}
    values = groups.new_tensor(_FP4)
    nearest = torch.bucketize(groups.abs() / scales, (values[1:] + values[:-1]) / 2)
    steps = (nearest + 8 * (groups < 0)).flatten(1)
    tensors |= {"weight_packed": _words(steps).view(torch.uint8), "weight_scale": stored[..., 0]}
    return tensors, (values[nearest].copysign(groups) * scales).flatten(1)


def _words(steps: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Each 8 of a row in one int32, from its lowest bits up."""
    shifts = torch.arange(0, 32, 4, device=steps.device)
    return (
        (steps.long().unflatten(1, (-1, 8))[..., list(order)] << shifts).sum(2).int().contiguous()
    )
