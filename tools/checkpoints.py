"""The quantised checkpoint formats that vLLM loads: their configs, and writing a model in them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.quant.quantiser import LARGEST
from fusion_kernels.quant.weight_format import dequantised
from fusion_kernels.runtime.op import FP8
from tools.four_bit import FORMATS as FOUR_BIT
from tools.four_bit import packed, packed_experts

_BLOCK = 128


def _compressed_tensors(kind: str, static: bool) -> dict[str, Any]:
    shared = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**shared, "strategy": "tensor" if static else "channel", "dynamic": False},
        "input_activations": {
            **shared,
            "strategy": "tensor" if static else "token",
            "dynamic": not static,
        },
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


FORMATS: dict[str, dict[str, Any] | None] = {
    "FP8": None,  # vLLM quantises a 16-bit checkpoint as it loads it.
    "block FP8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    },
    "W8A8 FP8": _compressed_tensors("float", static=False),
    "W8A8 FP8 static": _compressed_tensors("float", static=True),
    "W8A8 INT8": _compressed_tensors("int", static=False),
    "W8A8 INT8 static": _compressed_tensors("int", static=True),
    **FOUR_BIT,
}


def configure(config: Any, name: str) -> dict[str, Any]:
    """Mark a transformers config as being in a format. Returns what `LLM` needs to be told."""
    if FORMATS[name] is None:
        return {"quantization": "fp8"}
    config.quantization_config = FORMATS[name]
    return {}


def save(model: Any, folder: Path, name: str, sample: Tensor | None = None) -> dict[str, Any]:
    """Write `model` in a format, and leave it with the weights that were stored, dequantised.

    Static scales are calibrated on the token ids in `sample`. Returns the options of `configure`.
    """
    from safetensors.torch import save_file

    dtype, stored = torch.int8 if "INT8" in name else FP8, dict[str, Tensor | None]()
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and path != "lm_head" and FORMATS[name]
    }
    if name == "MXFP4 experts":
        layers, stored = {}, _quantised_experts(model)
    peaks: dict[Any, Tensor] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda m, args: peaks.update({m: args[0].abs().max()}))
        for layer in layers.values()
    ]
    if "static" in name:
        model(sample)
    for (path, layer), hook in zip(layers.items(), hooks, strict=True):
        hook.remove()
        if name in FOUR_BIT:
            tensors, weight = packed(layer.weight, name)
            layer.weight.copy_(weight)
            stored |= {f"{path}.{key}": x for key, x in tensors.items()} | {f"{path}.weight": None}
            continue
        steps, scales = _quantised(layer.weight.float(), name, dtype)
        layer.weight.copy_(dequantised(steps, scales, torch.float32))
        stored[f"{path}.weight"] = steps
        scales = scales.flatten() if "static" in name else scales
        stored[f"{path}.weight_scale{'_inv' if 'block' in name else ''}"] = scales
        if "static" in name:
            stored[f"{path}.input_scale"] = peaks[layer].float().reshape(1) / LARGEST[dtype]
    whole = model.state_dict() | stored
    if model.config.tie_word_embeddings:
        whole["lm_head.weight"] = None
    tensors = {key: x.cpu().contiguous().clone() for key, x in whole.items() if x is not None}
    save_file(tensors, folder / "model.safetensors")
    config = type(model.config).from_dict(model.config.to_dict())
    config.architectures, options = [type(model).__name__], configure(config, name)
    config.save_pretrained(folder)
    return options


def _quantised_experts(model: Any) -> dict[str, Tensor | None]:
    stored: dict[str, Tensor | None] = {}
    for path, weights in model.named_parameters():
        if weights.dim() == 3:
            tensors, meant = packed_experts(weights)
            weights.copy_(meant)
            stored |= {path + ending: x for ending, x in tensors.items()} | {path: None}
    return stored


def _quantised(weight: Tensor, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if "block" in name:
        peaks = weight.abs().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK)).amax((1, 3))
    else:
        peaks = weight.abs().amax((0, 1) if "static" in name else 1, keepdim=True)
    scales = peaks / LARGEST[dtype]
    steps = weight / dequantised(torch.ones_like(weight), scales, torch.float32)
    return (steps if dtype == FP8 else steps.round()).to(dtype), scales
