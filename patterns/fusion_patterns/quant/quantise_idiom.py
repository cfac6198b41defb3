"""cast(clamp(round(x / scale))), where scale is given or is max|x| / top  ->  fusion.quantize"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.launch import cdiv
from fusion_kernels.op import FLOATS, FP8
from fusion_kernels.quant.ops import Quantize
from fusion_kernels.quant.quantiser import GROUPS, LARGEST
from fusion_patterns.base import GraphPattern
from fusion_patterns.layout import PERMUTE, RESHAPES, long_axes, unreshaped
from fusion_patterns.nodes import (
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
from fusion_patterns.quant.scale_formula import Formula, read_formula
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.views import reshaped

_OTHER_FP8 = (torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_CLAMPS = (aten.clamp_min.default, aten.clamp_max.default)


@dataclass(frozen=True)
class _Steps:
    """`scaled`, which is then clamped and perhaps rounded."""

    scaled: Node
    low: float = -float("inf")
    high: float = float("inf")
    rounds: bool = False


class QuantiseIdiom(GraphPattern):
    name = "quantize"
    anchors = (CAST,)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16)]

    def pattern(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return quantised(x)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if dtype(node) not in (*LARGEST, *_OTHER_FP8, torch.uint8) or not shape(node):
            return None
        steps = _read_steps(operand(node))
        if is_call(steps.scaled, *ADD, *SUB) and _is_shifted_quotient(steps):
            raise Refusal("the quantiser has a zero point")
        if (found := _read_scaling(steps.scaled)) is None:
            return None
        x, factor, formula = found
        options = _range_options(node, steps, formula)
        if formula is None:
            return {node: rewriter.item(_emit_static(rewriter, x, factor, steps, options), 0)}
        root, rows, group = _ungrouped(rewriter, node, formula.source)
        scales = list(_scale_nodes(factor, formula))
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


def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """The quantiser of the rules' examples."""
    scale = x.float().abs().amax(-1, keepdim=True) / 448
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
    return any(is_call(t.scaled, *MUL, *DIV) and (t.rounds or steps.rounds) for t in terms)


def _read_scaling(node: Node) -> tuple[Node, Node, Formula | None] | None:
    """x, what it is multiplied or divided by, and how that comes from x unless it is one value."""
    if not is_call(node, *MUL, *DIV) or not all(map(is_tensor, node.args)) or node.kwargs:
        return None
    multiplies = is_call(node, *MUL)
    pairs: Any = (node.args, node.args[::-1]) if multiplies else (node.args,)
    for x, factor in pairs:
        if dtype(x) not in FLOATS or not same_shape(shape(x), shape(node)):
            continue
        formula = read_formula(factor)
        if formula and formula.inverted == multiplies and formula.measures(x, factor):
            return x, factor, formula
        if not long_axes(factor) and dtype(factor) in FLOATS:
            return x, factor, None
        if formula:
            raise Refusal("a scale covers something other than a token or a group of its values")
    return None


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


def _emit_static(
    rewriter: Rewriter, x: Node, factor: Node, steps: _Steps, options: dict[str, Any]
) -> Node:
    scale = factor
    if is_call(steps.scaled, *MUL):
        while is_call(scale, *MUL) and number(operand(scale, 1)) == 1:  # As in `1 / scale`.
            scale = operand(scale)
        is_inverse = is_call(scale, aten.reciprocal.default) and dtype(scale) == torch.float32
        if is_inverse:
            scale = operand(scale)
        else:
            wide = rewriter.emit(CAST, scale, torch.float32)
            scale = rewriter.emit(aten.reciprocal.default, wide)
    scale = unreshaped(unwidened(scale))
    return rewriter.emit_op(Quantize, x=unwidened(x), static_scale=scale, **options)


def _ungrouped(rewriter: Rewriter, node: Node, x: Node) -> tuple[Node, Node, int]:
    """The result and x as whole rows, where groups were made rows of their own; and their size."""
    group, root = width(x) or 0, sole_user(node)
    if group not in GROUPS or not is_call(root, *RESHAPES):
        return node, x, 0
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


def _scale_nodes(factor: Node, formula: Formula) -> Iterator[Node]:
    """The nodes that hold the scale: the first on the way to `factor`, and inverses of that."""
    wanted, seen, first = replace(formula, inverted=False), [factor], None
    while source := next(filter(read_formula, seen[-1].all_input_nodes), None):
        seen.append(source)
    for node in seen:
        first = node if read_formula(node) == wanted else first
    if first is not None:
        yield first
        return
    for node in seen:
        for user in users(node):
            if is_call(user, aten.reciprocal.default) and read_formula(user) == wanted:
                yield user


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
