"""vLLM's Triton kernel for queries with an output gate  ->  two norms, two rotations and a copy

Each head of its first operand is a query and then its gate. The kernel is found by its name and
its parameters: nothing here imports vLLM.
"""

from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
)
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.nodes import aten, dtype, outputs_of, shape, value, width
from fusion_patterns.idioms.rms_norm import gain_of
from fusion_patterns.idioms.vllm_ops import emit_lookup

_KERNEL = "vllm.model_executor.layers.fused_qk_norm_rope", "_fused_qk_rmsnorm_rope_gate_kernel"
_RESULTS = "q_out_ptr", "k_out_ptr", "gate_out_ptr"
_KNOWN = (
    "q_gate_ptr k_ptr q_out_ptr k_out_ptr gate_out_ptr q_weight_ptr k_weight_ptr cos_sin_cache_ptr "
    "positions_ptr q_gate_stride_t k_stride_t q_out_stride_t k_out_stride_t gate_out_stride_t "
    "cache_stride_p positions_stride_m positions_stride_t num_q_heads num_kv_heads head_dim "
    "rotary_dim half_rotary eps norm_beta INPUT_DTYPE HEAD_BLOCK ROT_HALF_BLOCK HAS_PASS HAS_MROPE "
    "MROPE_SECTION_H MROPE_SECTION_W"
)


class VllmGatedQueries(Step):
    name = "qk_norm_rope"
    anchors = (triton_kernel_wrapper_functional,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (given := _arguments(node)) is None:
            return None
        results: dict[Any, Node] = outputs_of(node)
        table, positions = given["cos_sin_cache_ptr"], given["positions_ptr"]
        if results.keys() != set(_RESULTS):
            raise Refusal("one of the rotated q, the rotated k and the gate is not used")
        if given.get("HAS_MROPE") or len(shape(positions)) != 1:
            raise Refusal("vLLM's kernel for gated queries is given several rows of positions")
        if width(table) != given["rotary_dim"] or value(table).stride(-1) != 1:
            raise Refusal("the table's rows are not the cos and sin of the rotated pairs")

        cos, sin = emit_lookup(rewriter, table, positions)
        tokens, size = shape(given["k_ptr"])[0], given["head_dim"]
        both = reshaped(rewriter, given["q_gate_ptr"], (tokens, given["num_q_heads"], 2 * size))
        q, gate = (sliced(rewriter, both, range(start, start + size)) for start in (0, size))
        k = reshaped(rewriter, given["k_ptr"], (tokens, given["num_kv_heads"], size))
        new = []
        for x, weight in ((q, given["q_weight_ptr"]), (k, given["k_weight_ptr"])):
            weight, offset = gain_of(weight, x, stored_as=x)
            normed = rewriter.emit(
                ir.rms_norm, x, weight=weight, bias=None, eps=given["eps"],
                weight_offset=offset + given.get("norm_beta", 0.0), dtype=dtype(x),
            )  # fmt: skip
            style = {"rotary_dim": given["rotary_dim"], "interleaved": False, "inverse": False}
            new.append(rewriter.emit(ir.rope, normed, cos, sin, **style, dtype=dtype(x)))
        new.append(rewriter.emit(aten.clone.default, gate, memory_format=torch.contiguous_format))
        pairs = zip(map(results.__getitem__, _RESULTS), new, strict=True)
        return {old: reshaped(rewriter, each, shape(old)) for old, each in pairs}


def _arguments(node: Node) -> dict[str, Any] | None:
    call: Any = node.kwargs
    function = getattr(kernel_side_table.get_kernel(call["kernel_idx"]), "fn", None)
    if (getattr(function, "__module__", None), getattr(function, "__name__", None)) != _KERNEL:
        return None
    given = {**kernel_side_table.get_constant_args(call["constant_args_idx"]), **call["kwargs"]}
    if unknown := given.keys() - {*_KNOWN.split(), "num_warps", "num_stages"}:
        raise Refusal(f"vLLM's kernel for gated queries has new parameters: {sorted(unknown)}")
    return given
