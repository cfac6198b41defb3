"""vLLM's layer of experts in each 4-bit format, with random weights and no engine around it."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker.workspace import init_workspace_manager

from fusion_kernels.moe.route import MoeRoute
from fusion_passes.vllm.timing import vary_quantised


def _compressed(name: str, kind: str) -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": kind,
        "symmetric": True,
        "strategy": "group",
        "group_size": 32,
    }
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}


FORMATS: dict[str, dict[str, Any]] = {
    "GPTQ": {
        "quant_method": "auto_gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
    },
    "AWQ": {"quant_method": "auto_awq", "bits": 4, "group_size": 128, "zero_point": True},
    "W4A16": _compressed("pack-quantized", "int"),
    "MXFP4": _compressed("mxfp4-pack-quantized", "float"),
    "NVFP4": {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16},
    "gpt-oss": {"quant_method": "gpt_oss_mxfp4"},
}


@contextlib.contextmanager
def one_rank(device: str) -> Iterator[None]:
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        init_workspace_manager(torch.device(device))
        with torch.no_grad():
            yield


def loaded(
    name: str,
    sizes: tuple[int, int, int, int],
    device: str,
    backend: str = "marlin",
    dtype: torch.dtype = torch.bfloat16,
    **changes: Any,
) -> tuple[Any, Any]:
    """A config that holds one layer, and its runner. `sizes` are experts, top-k, hidden, inner."""
    config = VllmConfig(compilation_config=CompilationConfig(mode=0))
    config.kernel_config.moe_backend = backend
    stored = copy.deepcopy({**FORMATS[name], **changes})
    options = {"has_bias": True, "activation": "swigluoai"} if name == "gpt-oss" else {}
    build = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    # vLLM 0.26 would look for one in the config of a model, and here is none.
    no_override = mock.patch.object(
        mxfp4, "_user_moe_activation_override", lambda: None, create=True
    )
    with set_current_vllm_config(config), torch.device(device), no_override:
        quantisation = get_quantization_config(stored["quant_method"]).from_config(stored)
        torch.set_default_dtype(dtype)
        try:
            runner = build(*sizes, quant_config=quantisation, prefix="layers.0.experts", **options)
        finally:
            torch.set_default_dtype(torch.float32)
        layer = runner.routed_experts
        parameters = dict(layer.named_parameters())
        vary_quantised(parameters)
        for role, each in parameters.items():
            if "bias" in role:
                each.normal_()
            elif role == "w13_weight_scale_2":  # A checkpoint has one for both gate and up.
                each[:, 1] = each[:, 0]
        layer.quant_method.process_weights_after_loading(layer)
        layer._ensure_moe_quant_config_init()
    return config, runner


def forward(runner: Any, x: Tensor, logits: Tensor) -> Tensor:
    """The experts, after our routing unless their kernel has its own."""
    layer, top_k = runner.routed_experts, runner.moe_config.experts_per_token
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic(x=x, router_logits=logits, input_ids=None)
    return layer.forward_modular(x, *MoeRoute.run(logits, top_k, "softmax", True))
