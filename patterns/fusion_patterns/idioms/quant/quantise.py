"""cast(clamp(round(x / scale))), where scale is given or is max|x| / top  ->  fusion.quantize"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.quant.ops import Quantize
from fusion_kernels.quant.quantiser import GROUPS, LARGEST
from fusion_kernels.runtime.launch import cdiv
from fusion_kernels.runtime.op import FLOATS, FP8
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.arithmetic import split_scale
from fusion_patterns.graph.layout import PERMUTE, RESHAPES, long_axes, unreshaped
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    DIV,
    MUL,
    SUB,
    as_slice,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    named_arguments,
    number,
    operand,
    same_shape,
    shape,
    sole_user,
    static,
    unwidened,
    users,
    value,
    width,
)
from fusion_patterns.idioms.quant.scale_formula import Formula, read_formula

_OTHER_FP8 = (torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_CLAMPS = (aten.clamp_min.default, aten.clamp_max.default)


@dataclass(frozen=True)
class _Steps:
    """`scaled`, which is then clamped and perhaps rounded."""

    scaled: Node
    low: float = -float("inf")
    high: float = float("inf")
    rounds: bool = False


@dataclass(frozen=True)
class _Scaling:
    """`x * constant`, then times or over `factor`. With a `formula`, the scale is that."""

    x: Node
    constant: float
    factor: Node | None = None
    divides: bool = True
    formula: Formula | None = None


class QuantiseIdiom(Step):
    name = "quantize"
    anchors = (CAST,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if dtype(node) not in (*LARGEST, *_OTHER_FP8, torch.uint8) or not shape(node):
            return None
        steps = _read_steps(operand(node))
        if is_call(steps.scaled, *ADD, *SUB) and _is_shifted_quotient(steps):
            raise Refusal("the quantiser has a zero point")
        if dtype(node) == torch.uint8 or not is_call(steps.scaled, *MUL, *DIV):
            return None
        if (found := _read_scaling(steps.scaled)) is None:
            if steps.rounds or dtype(node).is_floating_point:
                raise Refusal(
                    "its scale is neither one value nor the largest magnitude of a token or group "
                    "over a constant"
                )
            return None
        formula, options = found.formula, _range_options(node, steps, found.formula)
        if formula is None:
            scale = _static_scale(rewriter, found)
            fused = rewriter.emit_op(Quantize, x=found.x, static_scale=scale, **options)
            return {node: rewriter.item(fused, 0)}
        root, rows, group = _ungrouped(rewriter, node, formula.source)
        scales = list(_scale_nodes(found.factor, formula))
        copy = None
        if group and len(scales) == 1 and dtype(scales[0]) == torch.float32:
            copy = _column_major_copy(scales[0], cdiv(width(rows) or 0, group))
        fused = rewriter.emit_op(
            Quantize, x=rows, group=group, column_major=copy is not None, **options,
            **formula.options(dtype(node)),
        )  # fmt: skip
        replaced = {root: reshaped(rewriter, rewriter.item(fused, 0), shape(root))}
        if copy is not None:
            return {**replaced, copy: rewriter.item(fused, 1)}
        computed = rewriter.item(fused, 1)
        for scale in scales:
            new = reshaped(rewriter, computed, shape(scale))
            is_wide = dtype(scale) == torch.float32
            replaced[scale] = new if is_wide else rewriter.emit(CAST, new, dtype(scale))
        return replaced


@op_term([Quantize.overload], lambda rewriter, node: [named_arguments(node)])
def quantised(x: Tensor, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A quantiser with any scheme; on tensors, to FP8. Its node gives the steps and the scales."""
    scale = x.float().abs().amax(-1, keepdim=True) / 448 if static_scale is None else static_scale
    return (x / scale).clamp(-448, 448).to(FP8), scale


def _read_steps(node: Node) -> _Steps:
    if is_float_cast(node):
        return _read_steps(operand(node))
    if is_call(node, aten.round.default):
        return replace(_read_steps(operand(node)), rounds=True)
    if is_call(node, *_CLAMPS) and (bound := number(operand(node, 1))) is not None:
        inner = _read_steps(operand(node))
        if node.target is aten.clamp_min.default:
            return replace(inner, low=max(inner.low, bound))
        return replace(inner, high=min(inner.high, bound))
    return _Steps(node)


def _is_shifted_quotient(steps: _Steps) -> bool:
    terms = [_read_steps(term) for term in steps.scaled.all_input_nodes if is_tensor(term)]
    return any(_has_two_tensors(t.scaled) and (t.rounds or steps.rounds) for t in terms)


def _has_two_tensors(node: Node) -> bool:
    return is_call(node, *MUL, *DIV) and all(map(is_tensor, node.args)) and not node.kwargs


def _read_scaling(node: Node) -> _Scaling | None:
    inner, constant = split_scale(node)
    if not is_tensor(inner) or not 0 < constant < math.inf:
        return None
    if not _has_two_tensors(inner):
        return _Scaling(inner, constant) if dtype(inner) in FLOATS else None
    divides = is_call(inner, *DIV)
    pairs: Any = (inner.args,) if divides else (inner.args, inner.args[::-1])
    for x, factor in pairs:
        if dtype(x) not in FLOATS or not same_shape(shape(x), shape(node)):
            continue
        formula = read_formula(factor)
        for values, more in ((x, 1.0), split_scale(x)):
            if formula and formula.inverted != divides and formula.measures(values, factor):
                scale = replace(formula, inverted=False).over(constant * more, torch.float32)
                return _Scaling(values, 1.0, factor, divides, scale) if scale else None
        if not long_axes(factor) and dtype(factor) in FLOATS:
            return _Scaling(unwidened(x), constant, factor, divides)
    return _Scaling(inner, constant) if constant != 1 and not divides else None


def _range_options(node: Node, steps: _Steps, formula: Formula | None) -> dict[str, Any]:
    if dtype(node) not in LARGEST:
        raise Refusal(f"it quantises to {dtype(node)}, not to float8_e4m3fn or int8")
    low, high = steps.low, steps.high
    if dtype(node) == FP8:
        if steps.rounds or low > -448 or high < 448:
            raise Refusal("the values are rounded or clamped to less than FP8 holds")
        return {"dtype": FP8}
    if not steps.rounds:
        raise Refusal("the quantiser truncates instead of rounding")
    if formula and formula.stays_within(127):
        low, high = max(low, -128), min(high, 127)
    if low not in (-128, -127) or high != 127:
        raise Refusal(f"the values range from {low:g} to {high:g}, which is not INT8's range")
    return {"dtype": torch.int8, "lowest": int(low)}


def _static_scale(rewriter: Rewriter, found: _Scaling) -> Node:
    scale, divides = found.factor, found.divides
    if scale is None:
        place = {"dtype": torch.float32, "device": value(found.x).device}
        return rewriter.emit(aten.full.default, [1], 1 / found.constant, **place)
    while is_call(scale, *MUL) and number(operand(scale, 1)) == 1:  # As in `1 / scale`.
        scale = operand(scale)
    if not divides and is_call(scale, aten.reciprocal.default) and dtype(scale) == torch.float32:
        scale, divides = operand(scale), True
    if not divides or found.constant != 1:
        scale = rewriter.emit(CAST, scale, torch.float32)
        scale = scale if divides else rewriter.emit(aten.reciprocal.default, scale)
        return rewriter.emit(aten.div.Tensor, scale, found.constant)
    return unreshaped(unwidened(scale))


def _ungrouped(rewriter: Rewriter, node: Node, x: Node) -> tuple[Node, Node, int]:
    """The result and x as whole rows, where groups were made rows of their own; and their size."""
    group, root = width(x) or 0, sole_user(node)
    if group not in GROUPS:
        return node, x, 0
    if not is_call(root, *RESHAPES):
        whole = width(rows := unwidened(unreshaped(x))) or 0
        return (node, rows, group) if whole > group and whole % group == 0 else (node, x, 0)
    if (whole := width(root) or 0) <= group or whole % group:
        return node, x, 0
    padded, cut = unwidened(unreshaped(x)), sole_user(root)
    if is_call(padded, aten.constant_pad_nd.default) and width(padded) == whole:
        rows, padding = operand(padded), [static(size) for size in operand(padded, 1)]
        kept = root, len(shape(root)) - 1, range(width(rows) or 0)
        is_zeros = not any(padded.args[2:]) and set(padding[:1] + padding[2:]) == {0}
        if cut and is_zeros and padding[1] in range(group) and as_slice(cut) == kept:
            return cut, unwidened(rows), group
    if width(padded) == whole:
        return root, padded, group
    return root, reshaped(rewriter, padded, shape(root)), group


def _scale_nodes(factor: Any, formula: Formula) -> Iterator[Node]:
    """The nodes that first hold the scale, on any way from the magnitudes that `factor` is from."""
    while source := next(filter(read_formula, factor.all_input_nodes), None):
        factor = source
    front = [factor]
    for node in front:
        if (found := read_formula(node)) and found.is_like(formula):
            yield node
        elif found:
            front += users(node)


def _column_major_copy(scale: Node, groups: int) -> Node | None:
    """The contiguous [groups, tokens] copy of the scales, if that is all that is made of them."""
    readers = [user for user in users(scale) if not is_call(user, *DIV, aten.reciprocal.default)]
    node = readers[0] if len(readers) == 1 else None
    while is_call(node, *RESHAPES):
        node = sole_user(node)
    if not is_call(node, PERMUTE) or len(shape(node)) != 2:
        return None
    copy, table = sole_user(node), operand(node)
    is_copy = is_call(copy, aten.clone.default) and value(copy).is_contiguous()
    return copy if is_copy and width(table) == groups else None
