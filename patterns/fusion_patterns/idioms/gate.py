"""silu(gate) * up, gelu(gate) * up, and their clamped forms  ->  ir.gate

Inductor has decomposed the activation by now, so the search starts from its one transcendental op.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.graph.arithmetic import (
    POW,
    Product,
    close,
    is_plain_add,
    other_operand,
    polynomial,
    products,
    split_offset,
    split_scale,
)
from fusion_patterns.graph.nodes import (
    DIV,
    MUL,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_square,
    is_tensor,
    is_widening,
    named_arguments,
    narrowed,
    number,
    operand,
    same_shape,
    shape,
    sole_user,
    unwidened,
)

_TANH_GELU = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}


@dataclass
class _Activation:
    """The activation is `constant * x * core`, or `x / core`."""

    name: str
    x: Node
    core: Node | None
    alpha: float = 1.0
    constant: float = 1.0
    divides: bool = False

    def products(self) -> list[Product]:
        """The activation, and then its products with other tensors."""
        if self.core is None or dtype(self.x) not in FLOATS:
            return []
        found = products(self.core, self.x, self.divides)
        return [each for each in found if each.powers == 1 and close(each.constant, self.constant)]


class GateIdiom(Step):
    name = "gated_activation"
    anchors: Sequence[Any] = (
        aten.exp.default,
        aten.sigmoid.default,
        aten.erf.default,
        aten.tanh.default,
    )

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (activation := _activation_around(node)) is None:
            return None
        x, found = activation.x, activation.products()
        gated = [product for product in found if len(product.others) == 1]
        if not gated:
            readers = found[-1].node.users if found else ()
            if len(readers) > 1 and any(is_call(reader, *MUL) for reader in readers):
                raise Refusal("the activated gate has a second consumer")
            return None
        root, (up,) = gated[-1].node, gated[-1].others
        if not is_tensor(up) or not same_shape(shape(up), shape(x)):
            raise Refusal("the gate and the up projection differ in shape")
        if not gated[-1].rounds_only_as(x):
            raise Refusal("it rounds to a lower precision on the way")
        gate, up, limit, up_offset = _unclamp(x, up)
        new = rewriter.emit(
            ir.gate, gate, up, activation=activation.name, limit=limit,
            alpha=activation.alpha, up_offset=up_offset, dtype=dtype(root), like=root,
        )  # fmt: skip
        return {root: new}


def silu_input(node: Node) -> Node | None:
    """x, if `node` is `x / (1 + exp(-x))` or `x * sigmoid(x)`."""
    if not is_call(node, *DIV, *MUL) or not all(map(is_tensor, node.args)):
        return None
    first, second = (unwidened(operand(node, index)) for index in range(2))
    if node.target in DIV:
        power, offset = split_offset(second)
        is_silu = offset == 1 and is_call(power, aten.exp.default)
        return first if is_silu and split_scale(operand(power)) == (first, -1) else None
    for x, factor in ((first, second), (second, first)):
        if is_call(factor, aten.sigmoid.default) and unwidened(operand(factor)) is x:
            return x
    return None


def _activation_around(node: Node) -> _Activation | None:
    inner = unwidened(operand(node))
    if node.target is aten.tanh.default:
        for x in _variables(inner):
            terms = polynomial(inner, x) or {}
            if terms.keys() == {1, 3} and all(close(terms[p], _TANH_GELU[p]) for p in terms):
                return _Activation("gelu_tanh", x, _plus_one(node), constant=0.5)
        return None
    x, scale = split_scale(inner)
    if node.target is aten.sigmoid.default:
        return _Activation("silu", x, node, alpha=scale)
    if node.target is aten.exp.default:
        return _Activation("silu", x, _plus_one(node), alpha=-scale, divides=True)
    is_gelu = close(scale, math.sqrt(0.5))
    return _Activation("gelu", x, _plus_one(node), constant=0.5) if is_gelu else None


def _variables(node: Any, depth: int = 4) -> list[Node]:
    """The tensors that a polynomial's first term is built from, the outermost first."""
    if not depth or not (is_call(node, *MUL, POW) or is_plain_add(node)):
        return []
    inputs = [unwidened(each) for each in node.all_input_nodes if is_tensor(each)]
    return inputs + [deeper for each in inputs for deeper in _variables(each, depth - 1)]


def _plus_one(node: Node) -> Node | None:
    user = sole_user(node)
    return user if user and is_plain_add(user) and number(other_operand(user, node)) == 1 else None


def _unclamp(gate: Node, up: Node) -> tuple[Node, Node, float | None, float]:
    """Fold in the clamps if they are `gate <= limit` and `|up| <= limit`, and an offset on up."""
    shifted, up_offset = split_offset(up)
    (raw_gate, gate_bounds), (raw_up, up_bounds) = _bounds(gate), _bounds(shifted)
    limit = gate_bounds[1]
    if limit is None or limit < 0 or gate_bounds[0] is not None or up_bounds != [-limit, limit]:
        return gate, shifted, None, up_offset
    return raw_gate, raw_up, limit, up_offset


def _bounds(node: Node) -> tuple[Node, list[float | None]]:
    """The tensor that `node` clamps, and the lower and upper bound."""
    source = operand(node) if is_float_cast(node) else node
    bounds: list[float | None] = [None, None]
    for side, clamp in ((1, aten.clamp_max.default), (0, aten.clamp_min.default)):
        if is_call(source, clamp) and (bound := number(operand(source, 1))) is not None:
            bounds[side], source = bound, operand(source)
    source = unwidened(source)
    return (
        (source, bounds) if dtype(node) in (dtype(source), torch.float32) else (node, [None, None])
    )


@op_term([GatedActivation.overload], lambda rewriter, node: [named_arguments(node)])
def fused_gate(gate: Tensor, up: Tensor) -> Tensor:
    """A gate with any activation, once the rule `gated_activation` has made it an op."""
    return F.silu(gate) * up


def _read_activated(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if node.target is aten.relu.default:
        wide = each if is_widening(each := sole_user(node)) else node
        square = sole_user(wide)
        name, result = ("relu_squared", square) if square and is_square(square) else ("relu", node)
        names = {"activation": name, "alpha": 1.0, "result": narrowed(result)}
        yield {"x": unwidened(operand(node)), NAMES: names}
    elif found := _activation_around(node):
        whole = [x for x in found.products() if not x.others and x.rounds_only_as(found.x)]
        for product in whole[-1:]:
            names = {"activation": found.name, "alpha": found.alpha, "result": product.node}
            yield {"x": found.x, NAMES: names}


@op_term([*GateIdiom.anchors, aten.relu.default], _read_activated)
def activated(x: Tensor) -> Tensor:
    """Any activation, at its core op. The match gets `activation`, `alpha` and `result`."""
    return F.gelu(x)
