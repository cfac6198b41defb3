"""Reading the aten ops that `scaled_dot_product_attention` turns into."""

from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    dtype,
    is_call,
    operand,
    outputs_of,
    same_size,
    shape,
)
from fusion_patterns.idioms.attention.operands import Found, unpadded

FLASH = aten._scaled_dot_product_flash_attention.default
SDPA = (
    FLASH,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_CUDNN_HIDDEN = (-65504.0, -65536.0)
"""What torch 2.11 gives cuDNN for False, in float16 and bfloat16."""


def read_sdpa(node: Node) -> Found | None:
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = {p.name: argument(node, i, p.name, p.default_value) for i, p in enumerate(parameters)}
    q, k, v, results = given["query"], given["key"], given["value"], outputs_of(node)
    if 0 not in results:
        return None
    if any(result.users for index, result in results.items() if index):
        raise Refusal("the graph also reads the log-sum-exp or the attention weights")
    if given["dropout_p"]:
        raise Refusal("it has dropout")
    if len(shape(q)) != 4 or isinstance(given["scale"], Node):
        raise Refusal("q is not [batch, heads, tokens, channels], or the scale is no constant")
    if given["is_causal"] and node.target is FLASH and not same_size(shape(q)[2], shape(k)[2]):
        raise Refusal("its causal mask counts from the last key")
    mask = given.get("attn_mask") or given.get("attn_bias")
    mask = mask and _as_given(unpadded(mask), node)
    return Found(
        q, k, v, results[0], given["scale"], mask, given["is_causal"], is_library_call=True
    )


def _as_given(mask: Node, call: Node) -> Node:
    """The boolean mask from which PyTorch makes an additive one, anew in each layer."""
    if not is_call(mask, aten.where.self):
        return mask
    condition, seen, hidden = operand(mask), filler(operand(mask, 1)), filler(operand(mask, 2))
    if is_call(condition, aten.logical_not.default) and dtype(operand(condition)) == torch.bool:
        condition, seen, hidden = operand(condition), hidden, seen
    origin = mask.meta.get("source_fn_stack")
    is_pytorchs = hidden in _CUDNN_HIDDEN and origin and origin == call.meta.get("source_fn_stack")
    return unpadded(condition) if seen == 0 and (hidden == -torch.inf or is_pytorchs) else mask


def filler(node: Any) -> float | None:
    """The value of a constant that has no dimensions."""
    if is_call(node, aten.full.default) and not shape(node):
        node = operand(node, 1)
    elif is_call(node, aten.scalar_tensor.default):
        node = operand(node)
    return float(node) if isinstance(node, int | float) else None
