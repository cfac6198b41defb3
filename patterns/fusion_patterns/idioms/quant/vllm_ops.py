"""vLLM's quantising ops, those that its own passes fuse, and its CUTLASS product  ->  our ops"""

import math
from typing import Any, ClassVar

import torch
from torch.fx import Node

from fusion_kernels.quant.ops import Quantize
from fusion_kernels.runtime.op import FP8
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped, size_node, sliced
from fusion_patterns.graph.layout import long_axes
from fusion_patterns.graph.nodes import aten, dtype, same_size, shape, static, value
from fusion_patterns.idioms.quant.operands import emit_product, library_operands, transposed
from fusion_patterns.idioms.quant.quantise import QuantiseIdiom
from fusion_patterns.idioms.quant.scaled_matmul import ScaledMatmulIdiom
from fusion_patterns.idioms.rms_norm import emit_rms_norm
from fusion_patterns.idioms.vllm_ops import HostOp, emit_residual_add, halves_of

_MIN_SCALE = {FP8: 1 / (448 * 512), torch.int8: torch.finfo(torch.float32).eps}
_TMA_ROWS = 4
"""DeepGEMM wants each column of scales to start at a multiple of 16 bytes."""


class VllmQuantise(HostOp, QuantiseIdiom):
    _WRITTEN: ClassVar[dict[str, tuple[str, ...]]] = {
        "_C::static_scaled_fp8_quant": ("steps",),
        "_C::static_scaled_int8_quant": ("steps",),
        "_C::dynamic_per_token_scaled_fp8_quant": ("steps", "scales"),
        "_C::dynamic_scaled_int8_quant": ("steps", "scales"),
        "_C::per_token_group_fp8_quant": ("steps", "scales"),
        "_C::rms_norm_static_fp8_quant": ("steps",),
        "_C::fused_add_rms_norm_static_fp8_quant": ("steps", "total"),
        "_C::rms_norm_dynamic_per_token_quant": ("steps", "scales", "total"),
        "_C::rms_norm_per_block_quant": ("steps", "scales", "total"),
        "_C::silu_and_mul_quant": ("steps",),
        "_C::silu_and_mul_per_block_quant": ("steps", "scales"),
    }
    ops = tuple(_WRITTEN)

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        if given.get("azp") is not None:
            raise Refusal("the quantiser has a zero point")
        old = {name: results[i] for i, name in enumerate(self._WRITTEN[op]) if i in results}
        if "steps" not in old:
            return None
        x, total = _prologue(rewriter, op, given)
        options = {"dtype": dtype(old["steps"])}
        if "scales" in self._WRITTEN[op]:
            options |= _dynamic_options(op, given, dtype(old["steps"]))
        elif long_axes(given["scale"]):
            raise Refusal("the static scale is not one value")
        else:
            options["static_scale"] = given["scale"]
        layout = _layout(old["scales"]) if "scales" in old and options.get("group") else {}
        fused = rewriter.emit_op(Quantize, x=x, **options, **layout)
        if not same_size(value(old["steps"]).numel(), value(x).numel()):
            raise Refusal("the quantised rows are padded")
        new = {"steps": rewriter.item(fused, 0), "total": total}
        if "scales" in old:
            new["scales"] = scales = rewriter.item(fused, 1)
            if layout.get("row_multiple"):
                rows = shape(old["scales"])[0]
                end = static(rows) or size_node(rewriter, rows, [x])
                scales = rewriter.emit(aten.slice.Tensor, scales, 1, 0, end)
            if layout:
                new["scales"] = transposed(rewriter, scales)
        return {node: reshaped(rewriter, new[name], shape(node)) for name, node in old.items()}


def _prologue(rewriter: Rewriter, op: str, given: dict[str, Any]) -> tuple[Node, Node]:
    """What the op quantises, and its input after any add."""
    x = given["input"]
    if "silu_and_mul" in op:
        halves = (sliced(rewriter, x, half) for half in halves_of(x))
        gated = rewriter.emit(
            ir.gate, *halves, activation="silu", limit=None, alpha=1.0, up_offset=0.0,
            dtype=dtype(x),
        )  # fmt: skip
        return gated, x
    if "rms_norm" not in op:
        return x, x
    if (residual := given.get("residual")) is not None:
        x = emit_residual_add(rewriter, x, residual)
    return emit_rms_norm(rewriter, x, given["weight"], None, given["epsilon"], like=x), x


def _dynamic_options(op: str, given: dict[str, Any], steps: torch.dtype) -> dict[str, Any]:
    options = {"group": given.get("group_size", 0), "scale_ub": given.get("scale_ub")}
    if op == "_C::per_token_group_fp8_quant":
        if (given["fp8_min"], given["fp8_max"]) != (-448, 448):
            raise Refusal("the values are rounded or clamped to less than FP8 holds")
        floor = max(given["eps"] / 448, 1e-10 * given["scale_ue8m0"])
        return {**options, "min_scale": floor, "power_of_two": given["scale_ue8m0"]}
    if "silu_and_mul" in op and options["scale_ub"] is not None:
        raise Refusal("the fused gate has an upper bound on its scales")
    is_unfloored = op == "_C::dynamic_scaled_int8_quant"
    return {**options, "min_scale": 0.0 if is_unfloored else _MIN_SCALE.get(steps, 0.0)}


def _layout(scales: Node) -> dict[str, Any]:
    """The arguments that give the strides of `scales`. vLLM's ops go by those, not by a flag."""
    table = value(scales)
    if same_size(table.stride(-1), 1) or static(table.shape[-1]) == 1:
        return {}
    rows = math.prod(table.shape[:-1])
    padded = (rows + _TMA_ROWS - 1) // _TMA_ROWS * _TMA_ROWS
    if table.dim() == 2 and same_size(table.stride(1), rows):
        return {"column_major": True}
    if table.dim() == 2 and same_size(table.stride(1), padded):
        return {"column_major": True, "row_multiple": _TMA_ROWS}
    raise Refusal("the scales are neither row-major nor column-major")


class VllmScaledMatmul(HostOp, ScaledMatmulIdiom):
    ops = ("_C::cutlass_scaled_mm",)

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        if 0 not in results:
            return None
        x, matrix, *scales = (given[name] for name in ("a", "b", "a_scales", "b_scales"))
        operands = library_operands(rewriter, x, matrix, *scales)
        return {results[0]: emit_product(rewriter, *operands, given["bias"], like=results[0])}


class VllmOtherMatmul(HostOp, ScaledMatmulIdiom):
    """Only says why they stay."""

    _REASONS: ClassVar[dict[str, str]] = {
        "_C::cutlass_scaled_mm_azp": "the activations have zero points",
        "_C::cutlass_scaled_fp4_mm": "the weights have 4 bits, and so have the activations",
        "_C::cutlass_w4a8_mm": "the weights have 4 bits, and the activations are quantised too",
        "_C::awq_gemm": "the weights are packed for AWQ's own kernel",
        "_C::gptq_gemm": "the weights are packed for GPTQ",
        "_C::allspark_w8a16_gemm": "the weights are packed for AllSpark",
        "vllm::triton_w4a16_gemm": "the weights are packed for vLLM's Triton kernel",
        "vllm::flashinfer_mm_bf16_fp4": "the weights are packed for FlashInfer",
        "vllm::flashinfer_mm_fp4": "the weights have 4 bits, and so have the activations",
        "vllm::mm_mxfp8": "the weights and the activations are in MXFP8",
        "vllm::bmm_fp8": "the product is FlashInfer's",
        "humming::humming_gemm": "the weights are packed for an older Humming than we read",
        "vllm::fp8_gemm_nt_op": "the product is DeepGEMM's; VLLM_USE_DEEP_GEMM=0 leaves it to us",
        "vllm::dynamic_flashinfer_deepgemm_blockscale_gemm": (
            "the product is FlashInfer's or DeepGEMM's; VLLM_USE_DEEP_GEMM=0 leaves it to us"
        ),
    }
    ops = tuple(_REASONS)
    reads_complex = True  # Inductor's matcher skips a node with microscaling dtypes too.

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        raise Refusal(self._REASONS[op])
