"""Reading how a graph gets a dynamic scale from the largest magnitude in each row."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.quant.quantiser import LARGEST
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.graph.arithmetic import close
from fusion_patterns.graph.layout import RESHAPES, long_axes, same_rows, unreshaped
from fusion_patterns.graph.nodes import (
    ADD,
    DIV,
    MUL,
    argument,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    number,
    operand,
    same_shape,
    shape,
    unwidened,
)


@dataclass(frozen=True)
class Formula:
    """`clamp(min(max|source|, scale_ub) / divisor + offset, low, high)`, or 1 over that."""

    source: Node
    scale_ub: Node | None = None
    divisor: float = 1.0
    offset: float = 0.0
    low: float = 0.0
    high: float | None = None
    rounded_to: torch.dtype | None = None
    power_of_two: bool = False
    min_power: float = 0.0
    inverted: bool = False

    def is_like(self, other: "Formula") -> bool:
        """Equal, but for the rounding of constants that were divided on the way."""
        names = ("divisor", "offset", "low", "high")
        pairs = [(getattr(self, name) or 0, getattr(other, name) or 0) for name in names]
        rest = replace(self, **{name: getattr(other, name) for name in names})
        return rest == other and all(close(*pair) for pair in pairs)

    def measures(self, x: Node, factor: Node) -> bool:
        """Whether `factor`, which follows this formula, has one value for each row of `x`."""
        sizes = (1,) * (len(shape(x)) - len(shape(factor))) + shape(factor)
        if not same_shape(sizes, (*shape(x)[:-1], 1)):
            return False
        x, source = (_values(each) for each in (x, self.source))
        # Inductor drops a cast to 16 bits and back, so x may be the source before its rounding.
        return x is source or (is_float_cast(source) and _values(operand(source)) is x)

    def stays_within(self, top: float) -> bool:
        """Whether the scaled values need no clamp."""
        is_bounded = self.scale_ub is not None or self.high is not None
        return self.divisor <= top and not is_bounded and self.rounded_to is None

    def options(self, steps: torch.dtype) -> dict[str, Any]:
        """As arguments of our ops."""
        return {
            "scale_ub": self.scale_ub,
            "min_scale": self.low,
            "max_scale": self.high,
            "power_of_two": self.power_of_two,
            "divisor": None if close(self.divisor, LARGEST[steps]) else self.divisor,
            "scale_dtype": self.rounded_to,
            "scale_offset": self.offset,
            "min_power": self.min_power,
        }

    def over(self, constant: float, result: torch.dtype) -> "Formula | None":
        """The formula of this one's value divided by `constant`, in the dtype `result`."""
        constant = 1 / constant if self.inverted else constant
        if constant == 1:
            return self
        if constant < 0 or self.power_of_two:
            return None
        high = None if self.high is None else self.high / constant
        scaled = replace(self, offset=self.offset / constant, low=self.low / constant, high=high)
        return replace(scaled, divisor=self.divisor * constant).rounded(result)

    def rounded(self, result: torch.dtype) -> "Formula":
        is_exact = result == torch.float32 or self.inverted or self.power_of_two
        return self if is_exact else replace(self, rounded_to=result)


def _values(node: Node) -> Node:
    """The earliest tensor with the same values in the same order."""
    earlier = unreshaped(unwidened(node))
    return node if earlier is node else _values(earlier)


def read_formula(node: Any, depth: int = 16) -> Formula | None:
    if not is_tensor(node) or node.op != "call_function" or dtype(node) not in FLOATS:
        return None
    if (source := _peak_of(node)) is not None:
        return Formula(source)
    if (raw := _before_power_of_two(node)) is not None:
        inner = read_formula(raw, depth - 1)
        return (
            replace(inner, power_of_two=True)
            if inner and not (inner.inverted or inner.power_of_two)
            else None
        )
    steps = (*RESHAPES, *MUL, *DIV, *ADD, aten.reciprocal.default, *_LOWER, *_UPPER)
    if not depth or not (is_call(node, *steps) or is_float_cast(node)):
        return None
    first, second = operand(node), argument(node, 1)
    is_binary = is_call(node, *MUL, *DIV, *ADD, aten.minimum.default, aten.maximum.default)
    if is_binary and (number(first) is not None or first.op == "placeholder"):
        first, second = second, first
    if (inner := read_formula(first, depth - 1)) is None:
        return None
    if is_call(node, *RESHAPES):
        return inner
    if is_float_cast(node):
        return inner.rounded(dtype(node))
    if is_call(node, aten.reciprocal.default):
        return replace(inner, inverted=not inner.inverted)
    if is_call(node, *_LOWER, *_UPPER):
        return _bounded(inner, second, is_call(node, *_UPPER))
    if not (constant := number(second)) or node.kwargs:
        return None
    if is_call(node, *ADD):
        is_plain = not (inner.inverted or inner.power_of_two or inner.low or inner.high)
        return replace(inner, offset=inner.offset + constant) if is_plain and constant > 0 else None
    if is_call(node, *DIV) and first is operand(node):
        return inner.over(constant, dtype(node))
    if is_call(node, *DIV):
        inner = replace(inner, inverted=not inner.inverted)
    return inner.over(1 / constant, dtype(node))


_LOWER = (aten.clamp_min.default, aten.maximum.default)
_UPPER = (aten.clamp_max.default, aten.clamp_max.Tensor, aten.minimum.default)


def _bounded(formula: Formula, bound: Any, is_upper: bool) -> Formula | None:
    if formula.power_of_two and not (formula.inverted or is_upper) and (floor := number(bound)):
        return replace(formula, min_power=max(floor, formula.min_power))
    if formula.inverted or formula.power_of_two:
        return None
    if (constant := number(bound)) is None:
        is_first = is_upper and formula == Formula(formula.source)
        fits = is_first and is_tensor(bound) and not long_axes(bound) and dtype(bound) in FLOATS
        return replace(formula, scale_ub=_values(bound)) if fits else None
    if is_upper:
        high = constant if formula.high is None else min(constant, formula.high)
        return replace(formula, high=high) if high >= formula.low else None
    fits = formula.high is None or constant <= formula.high
    return replace(formula, low=max(constant, formula.low)) if fits else None


def _before_power_of_two(node: Node) -> Node | None:
    """s, if `node` is `2 ** ceil(log2(s))`."""
    if is_call(node, aten.exp2.default):
        exponent = operand(node)
    elif is_call(node, aten.pow.Scalar) and operand(node) == 2:
        exponent = operand(node, 1)
    else:
        return None
    if is_call(exponent, aten.ceil.default) and is_call(
        log := operand(exponent), aten.log2.default
    ):
        return operand(log) if dtype(log) == torch.float32 else None
    return None


def _peak_of(node: Node) -> Node | None:
    """x, if `node` is the largest magnitude in each of its rows."""
    if is_call(node, operator.getitem) and operand(node, 1) == 0:
        node = operand(node)
    if (reduced := _reduced(node, aten.amax.default, aten.max.dim)) is not None:
        sizes = unwidened(reduced)
        if is_call(sizes, *RESHAPES) and is_call(same_rows(sizes), aten.abs.default):
            sizes = same_rows(sizes)
        return unwidened(operand(sizes)) if is_call(sizes, aten.abs.default) else None
    if is_call(node, aten.maximum.default):  # max(-min(x), max(x)), perhaps with 0 among them
        for negated, top in (node.args, node.args[::-1]):
            if is_call(negated, aten.neg.default):
                low = _reduced(
                    _past_zero(operand(negated), aten.minimum.default), aten.amin.default
                )
                high = _reduced(_past_zero(top, aten.maximum.default), aten.amax.default)
                return unwidened(low) if low is not None and low is high else None
    return None


def _reduced(node: Any, *reductions: Any) -> Node | None:
    """The tensor whose rows `node` reduces."""
    if not is_call(node, *reductions) or not shape(x := operand(node)):
        return None
    dims, rank = argument(node, 1, "dim", []), len(shape(x))
    axes = {axis % rank for axis in ([dims] if isinstance(dims, int) else dims or range(rank))}
    return x if rank - 1 in axes and axes.isdisjoint(set(long_axes(x)) - {rank - 1}) else None


def _past_zero(node: Any, extreme: Any) -> Any:
    is_zero = is_call(node, extreme) and is_call(zeros := operand(node, 1), aten.full.default)
    return operand(node) if is_zero and operand(zeros, 1) == 0 else node
