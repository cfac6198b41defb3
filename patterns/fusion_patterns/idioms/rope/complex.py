"""view_as_real(view_as_complex(pairs of x) * (cos + i sin))  ->  ir.rope

Inductor generates no code for complex numbers, so unfused this is several kernels for each tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.replay import replayed
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.twins import has_twin
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import COPIES, PERMUTE, RESHAPES, is_rearrangement, is_view
from fusion_patterns.graph.nodes import (
    argument,
    as_selection,
    aten,
    columns,
    dtype,
    is_call,
    is_last_dim,
    is_tensor,
    is_widening,
    operand,
    same_shape,
    shape,
    sole_user,
    users,
    value,
    width,
)
from fusion_patterns.idioms.rope.angle_columns import AS_COMPLEX, AS_REAL
from fusion_patterns.idioms.rope.real import READ
from fusion_patterns.idioms.rope.rotation import (
    CAT,
    MOVES_CHANNELS,
    Rotation,
    flattened,
    paired,
    stacked,
)

_AS_DTYPE = aten.view.dtype
_CONJUGATES = (aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)


class ComplexRopeIdiom(Step):
    name = "qk_norm_rope"
    reads_complex = True
    anchors: Sequence[Any] = (AS_REAL, _AS_DTYPE)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        product = operand(node)
        if not is_complex_product(product) or dtype(node) != dtype(product).to_real():
            return None
        made = filter(is_made_complex, product.all_input_nodes)
        if not (candidates := [each for each in made if same_shape(shape(each), shape(product))]):
            return None
        product.meta[READ] = True
        x = min(candidates, key=lambda each: _likeness_to_angles(rewriter, each))
        turns = operand(product, 1 if x is operand(product) else 0)
        if dtype(product) == torch.complex128:
            raise Refusal("the rotation is computed in float64")
        if not (pairs := width(product)):
            raise Refusal("the rotation's width is symbolic")
        if width(turns) != pairs:
            raise Refusal("cos and sin do not have a value for each pair of channels")
        if len(users(product)) > 1:
            raise Refusal("the rotated values are also used as complex numbers")

        base, turned, interleaved = _channels(rewriter, x)
        turns, inverse = _unconjugated(rewriter, turns)
        parts = rewriter.emit(AS_REAL, turns)
        cos, sin = (rewriter.emit(aten.select.int, parts, -1, part) for part in range(2))
        rotation = Rotation(node, base, turned, cos, sin, interleaved, inverse)
        if node.target is AS_REAL and (halves := _joined_as_halves(node)) is not None:
            rotation.root, rotation.to_halves = halves, interleaved
        elif not interleaved:
            raise Refusal(MOVES_CHANNELS)
        elif node.target is AS_REAL:
            flat = flattened(node)
            rotation.root, rotation.in_pairs = flat or node, flat is None
        return rotation.emit(rewriter)


def is_complex_product(node: Node) -> bool:
    factors = node.all_input_nodes if is_call(node, aten.mul.Tensor) else []
    return len(factors) == 2 and all(is_tensor(f) and dtype(f).is_complex for f in factors)


def is_made_complex(node: Node) -> bool:
    """Whether `node` is real channels, taken two at a time."""
    if is_call(node, _AS_DTYPE):
        return dtype(operand(node)) == dtype(node).to_real() != dtype(node)
    return is_call(node, AS_COMPLEX, aten.complex.default)


def _likeness_to_angles(rewriter: Rewriter, factor: Node) -> tuple[bool, bool]:
    """Either reading is right. But q and k share their angles, and have their pairs in heads."""
    is_shared = len(users(factor)) > 1 or has_twin(rewriter, factor)
    return is_shared, not is_view(_uncopied(operand(factor)))


def _uncopied(node: Node) -> Node:
    while is_widening(node) or is_call(node, *COPIES):
        node = operand(node)
    return node


def _channels(rewriter: Rewriter, x: Node) -> tuple[Node, range, bool]:
    """The real tensor and columns that complex `x` holds, and whether they are interleaved."""
    pairs = _uncopied(operand(x))
    if x.target is _AS_DTYPE:
        return *columns(pairs), True
    parts = stacked(pairs) if x.target is AS_COMPLEX else (operand(x), operand(x, 1))
    if parts is None:
        heads = reshaped(rewriter, pairs, (*shape(x)[:-1], 2 * shape(x)[-1]))
        return *columns(heads), True
    for interleaved in (False, True):
        if source := paired(parts[0], parts[1], interleaved):
            return *source, interleaved
    raise Refusal("the real and imaginary parts are not the paired channels of one tensor")


def _unconjugated(rewriter: Rewriter, turns: Node) -> tuple[Node, bool]:
    """`turns` without its conjugations, and whether their number is odd."""
    node, views, conjugations = turns, [], 0
    while is_rearrangement(node) or is_call(node, *_CONJUGATES):
        conjugations += is_call(node, *_CONJUGATES)
        views += [node] if is_call(node, *RESHAPES, PERMUTE) else []
        node = operand(node)
    if conjugations and not value(node).is_conj():
        return replayed(rewriter, node, reversed(views)), conjugations % 2 == 1
    if value(turns).is_conj():
        raise Refusal("the angles are a conjugated view, whose parts cannot be read in place")
    return turns, False


def _joined_as_halves(pairs: Node) -> Node | None:
    """`cat((z.real, z.imag), -1)`, if that is all that happens to `pairs`."""
    parts = users(pairs)
    joined = sole_user(parts[0]) if len(parts) == 2 else None
    if not is_call(joined, CAT) or not is_last_dim(joined, argument(joined, 1, "dim", 0)):
        return None
    chosen = [as_selection(part) if sole_user(part) is joined else None for part in operand(joined)]
    found = [c and c[0] is pairs and is_last_dim(pairs, c[1]) and (c[2] % 2,) for c in chosen]
    return joined if found == [(0,), (1,)] else None
