"""Reading a linear layer with quantised weights and the quantiser before it, and their terms."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.linear.four_bit import BESIDE
from fusion_kernels.quant.ops import ActivationQuant, NormQuant, Quantize
from fusion_kernels.quant.packings import PACKINGS
from fusion_kernels.quant.weight_format import scale_block
from fusion_patterns import ir
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Rewriter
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
    shape,
    value,
    width,
)
from fusion_patterns.idioms.linear_layers import Linear, with_later_bias
from fusion_patterns.idioms.quant.quantise import quantised

_PRODUCERS: dict[Any, Any] = {op.overload: op for op in (Quantize, NormQuant, ActivationQuant)}


def read_scaled_linear(node: Node) -> Linear | None:
    if not is_call(node, ir.scaled_linear):
        return None
    x, weight, scales, bias, x_scales = (operand(node, i) for i in range(5))
    layer = Linear(node, node, x, weight, bias, None, weight_scales=scales, x_scales=x_scales)
    if "weight_type" in node.kwargs:
        return _with_four_bits(layer)
    scaling = x_scales and _scales_source(x_scales)
    if scaling and is_call(own := own_quantiser([layer]), Quantize.overload):
        layer.unquantised, scaling = operand(own), quantiser_call(own).scheme()
    block = scale_block(shape(weight), shape(scales))
    layer.kind = dtype(node), dtype(weight), dtype(scales), block, scaling
    return layer if bias else with_later_bias(layer)


def _with_four_bits(layer: Linear) -> Linear:
    given, weight = {**layer.product.kwargs, "scales": layer.weight_scales}, layer.weight
    # Siblings are read with one set of strides, which in a tiled packing follow from the rows.
    layer.kind = {
        name: _storage(each, weight) if isinstance(each, Node) and name != "x_order" else each
        for name, each in {**given, "weight": weight}.items()
    }
    packing = PACKINGS[str(given.get("packing", "rows"))]
    layer.kind["rows"] = packing.is_tiled and shape(weight)[0]
    # A bias that is added afterwards is not in the order in which the op would read it.
    return layer if layer.bias or packing.row_scales else with_later_bias(layer)


def _storage(node: Node, weight: Node) -> Any:
    return dtype(node), value(node).stride(), shape(node)[1:], shape(node)[:1] == shape(weight)[:1]


def four_bit_options(layers: list[Linear]) -> dict[str, Any]:
    """The arguments that say how the layers' weights are stored, if those have 4 bits."""
    given = [each.product.kwargs for each in layers]
    return {
        name: [each[name] for each in given] if name in BESIDE else first
        for name, first in given[0].items()
        if name != "dtype"
    }


def _read_operands(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    return [dict(zip(("x", "weight", "scales", "bias"), node.args, strict=False))]


@op_term([ir.scaled_linear], _read_operands)
def scaled_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer with 8-bit weights. x may be in 8 bits too: see `steps_of`."""
    return F.linear(x, weight * scales, bias)


def _read_steps(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    is_steps = is_call(op := operand(node), *_PRODUCERS) and operand(node, 1) == 0
    return [{"x": operand(op)}] if is_steps else []


@op_term([operator.getitem], _read_steps)
def steps_of(x: Tensor) -> Tensor:
    """The 8-bit result of `quantize`, `norm_quant` or `activation_quant`; x is its first input."""
    return quantised(x)[0]


def quantiser_call(op: Node) -> Any:
    return _PRODUCERS[op.target].bind(*op.args, **op.kwargs)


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


def own_quantiser(group: list[Linear]) -> Node | None:
    """The op that quantises the layers' input with their scales, if nothing else reads either."""
    steps, x_scales = same_rows(group[0].x), group[0].x_scales
    if not is_call(steps, operator.getitem) or not is_call(op := operand(steps), *_PRODUCERS):
        return None
    assert x_scales is not None
    results, (source, flipped) = outputs_of(op), _scales_source(x_scales)
    call = quantiser_call(op)
    if call.static_scale is not None:
        matches = _scales_source(call.static_scale)[0] is source
    else:
        is_transposed = call.column_major and len(long_axes(x_scales)) > 1
        matches = source is results.get(1) and flipped == is_transposed
        matches = matches and width(x_scales) == call.scales_in(width(steps))
    through = (CAST, aten.slice.Tensor)
    readers = {*consumers(steps), *(consumers(results[1], through) if 1 in results else ())}
    return op if matches and readers == {each.product for each in group} else None
