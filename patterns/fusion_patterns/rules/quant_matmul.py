"""(add, norm,) quantise, scaled products, then a gate or a residual add  ->  fusion.quant_matmul"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.cards.problem import ALIGNMENT, Baseline
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.quant_matmul import QuantMatmul, scale_block
from fusion_kernels.quant.ops import ActivationQuant, NormQuant, Quantize
from fusion_kernels.runtime.op import FP8
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import (
    COPIES,
    PERMUTE,
    RESHAPES,
    consumers,
    long_axes,
    same_rows,
    unreshaped,
)
from fusion_patterns.graph.nodes import (
    CAST,
    aten,
    dtype,
    is_call,
    is_float_cast,
    operand,
    outputs_of,
    same_size,
    shape,
    value,
    width,
)
from fusion_patterns.idioms.linear_layers import Linear, LinearPattern, with_later_bias
from fusion_patterns.idioms.norms import Norm
from fusion_patterns.idioms.quant.operands import RAISED
from fusion_patterns.rules.quant_producers import lacks_fp8

_PRODUCERS: dict[Any, Any] = {op.overload: op for op in (Quantize, NormQuant, ActivationQuant)}


class QuantMatmulPattern(LinearPattern):
    name = "quant_matmul"
    anchors = (QuantMatmul.overload,)
    reads_quantised = True

    def get_inputs(self) -> list[Tensor]:
        weight = torch.randint(-127, 128, (8, 16), dtype=torch.int8)
        return [torch.randn(3, 16), torch.randn(16), weight, torch.rand(8, 1)]

    def pattern(self, x: Tensor, gain: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, gain.shape, gain, 1e-6), weight * scales)

    def read(self, node: Node) -> Linear | None:
        call: Any = QuantMatmul.bind(*node.args, **node.kwargs)
        if RAISED not in node.meta or (out := outputs_of(node).get(0)) is None:
            return None
        (weight,), (scales,) = call.weights, call.weight_scales
        linear = Linear(node, out, call.x, weight, next(iter(call.biases), None), None)
        block = scale_block(shape(weight), shape(scales))
        x_scales = call.x_scales and _scales_source(call.x_scales)
        linear.weight_scales, linear.x_scales = scales, call.x_scales
        if x_scales and is_call(own := _private_producer([linear]), Quantize.overload):
            linear.unquantised = operand(own)
            x_scales = Quantize.bind(*own.args, **own.kwargs).scheme()
        linear.kind = dtype(out), dtype(weight), dtype(scales), block, x_scales
        return linear if linear.bias else with_later_bias(linear)

    def prologue(
        self, rewriter: Rewriter, group: list[Linear]
    ) -> tuple[dict[str, Any], Node | None]:
        x, x_scales = group[0].x, group[0].x_scales
        if x_scales is None:
            return super().prologue(rewriter, group)
        plain = {"x": x, "x_scales": x_scales}, None
        if (producer := _private_producer(group[:1] if group[0].unquantised else group)) is None:
            return plain
        call = _PRODUCERS[producer.target].bind(*producer.args, **producer.kwargs)
        options = {"quantize": True, **call.scheme()}
        if isinstance(call, NormQuant):
            if call.bias is not None:
                return plain
            options["norm_dtype"] = call.norm_dtype or call.total_dtype
            norm = Norm.of(vars(call), outputs_of(producer).get(2))
            return {**options, **norm.as_prologue(rewriter, shape(x))}, norm.total
        if isinstance(call, ActivationQuant):  # The gate then goes to the layers before it.
            if shape(x)[1] % ALIGNMENT:  # This site may be undone, and would take theirs with it.
                return plain
            rows = rewriter.emit_op(GatedActivation, **vars(call.unquantised))
        else:
            rows = call.x
        return {**options, "x": reshaped(rewriter, rows, shape(x))}, None

    def emit(self, rewriter: Rewriter, group: list[Linear], options: dict[str, Any]) -> Node:
        scales = [each.weight_scales for each in group]
        return rewriter.emit_op(
            QuantMatmul, weight_scales=scales, out_dtype=dtype(group[0].out), **options
        )

    def unsupported(self, node: Node, target: Target) -> str | None:
        return lacks_fp8(dtype(operand(node, 1)[0]), target)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        args, kwargs = map_arg((node.args, node.kwargs), value)
        call = QuantMatmul.bind(*args, **kwargs)
        return target.loses(
            "quant_matmul",
            Baseline.CUBLAS if target.token_range is None else Baseline.CUTLASS,  # As vLLM has.
            call.x.shape[0],
            dtype=call.dtype if call.weight_only else call.weights[0].dtype,
            widths=(int(call.x.shape[1]),),
            scales="tensor" if _is_what_cublas_does(node, call) else "rows",
        )


def _is_what_cublas_does(node: Node, call: QuantMatmul) -> bool:
    """An FP8 product with one scale for each side, and no norm or gate on either side of it."""
    has_gate = call.gate is not None or is_call(same_rows(operand(node)), GatedActivation.overload)
    x_scales = call.x_scales if call.static_scale is None else call.static_scale
    is_per_tensor = x_scales is not None and same_size(x_scales.numel(), 1)
    is_per_tensor = is_per_tensor and call.weight_block == (0, 0)
    return is_per_tensor and call.weights[0].dtype == FP8 and not (call.norm or has_gate)


def _scales_source(scales: Node) -> tuple[Node, bool]:
    """The node whose values `scales` holds, in order unless they were transposed on the way."""
    flipped = False
    while True:
        is_padding = is_call(scales, aten.slice.Tensor) and _cuts_padding(scales)
        if is_call(scales, PERMUTE) and len(shape(scales)) == 2:
            flipped ^= len(long_axes(scales)) > 1
        elif not (is_padding or is_call(scales, *RESHAPES, *COPIES) or _keeps_scales(scales)):
            return scales, flipped
        scales = operand(scales)


def _cuts_padding(node: Node) -> bool:
    item = operand(node)
    op = operand(item) if is_call(item, operator.getitem) else None
    return is_call(op, *_PRODUCERS) and "row_multiple" in op.kwargs and node.args[1:3] == (1, 0)


def _keeps_scales(node: Node) -> bool:
    """Whether `node` is a cast that changes no scale."""
    if not is_float_cast(node):
        return False
    source = unreshaped(operand(node))
    op = operand(source) if is_call(source, operator.getitem) else None
    rounded_to = op.kwargs.get("scale_dtype") if is_call(op, *_PRODUCERS) else None
    return dtype(node) in (torch.float32, rounded_to)


def _private_producer(group: list[Linear]) -> Node | None:
    """The op that quantises the layers' input with their scales, if nothing else reads either."""
    steps, x_scales = same_rows(group[0].x), group[0].x_scales
    if not is_call(steps, operator.getitem) or not is_call(op := operand(steps), *_PRODUCERS):
        return None
    assert x_scales is not None
    results, (source, flipped) = outputs_of(op), _scales_source(x_scales)
    call = _PRODUCERS[op.target].bind(*op.args, **op.kwargs)
    if call.static_scale is not None:
        matches = _scales_source(call.static_scale)[0] is source
    else:
        is_transposed = call.column_major and len(long_axes(x_scales)) > 1
        matches = source is results.get(1) and flipped == is_transposed
        matches = matches and width(x_scales) == call.scales_in(width(steps))
    through = (CAST, aten.slice.Tensor)
    readers = {*consumers(steps), *(consumers(results[1], through) if 1 in results else ())}
    return op if matches and readers == {each.product for each in group} else None
