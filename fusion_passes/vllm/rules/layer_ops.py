"""Defining `torch.ops.fusion_vllm.*`: ops that find their layer by its name at run time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.opaque_object import get_opaque_type_name
from vllm.utils.torch_utils import LayerName, LayerNameType

from fusion_kernels.runtime import call_sites

_LIBRARY = torch.library.Library("fusion_vllm", "FRAGMENT")
LAYER_NAME = (
    f"{get_opaque_type_name(LayerName) if LayerNameType is LayerName else 'str'} layer_name"
)
"""The parameter of a schema."""


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Add an op to `torch.ops.fusion_vllm`."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.flexible_layout])
    for device in ("CUDA", "CPU"):
        _LIBRARY.impl(name, function, device)
    torch.library.register_fake(f"fusion_vllm::{name}", fake, lib=_LIBRARY)
    call_sites.install_function(getattr(torch.ops.fusion_vllm, name).default, function)


@functools.cache
def _attention_context() -> Any:
    """Imported late: a config is built, and our ops defined, before vLLM's layers are loaded."""
    from vllm.model_executor.layers.attention.attention import get_attention_context

    return get_attention_context


def context_of(layer_name: Any) -> tuple[Any, ...]:
    """The batch's metadata, the layer, its cache and the slots."""
    return _attention_context()(getattr(layer_name, "value", layer_name))
