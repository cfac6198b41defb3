"""Reading shifts, masks and arithmetic on packed integers as `(values - zeros) * scales + offsets`.

Each of those is known by the tensor that it comes from, and the bit at which each element starts.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.graph.layout import COPIES, RESHAPES, is_view
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    DIV,
    MUL,
    SUB,
    argument,
    as_slice,
    aten,
    describe,
    dtype,
    is_call,
    is_tensor,
    number,
    operand,
    prims,
    shape,
)
from fusion_patterns.idioms.quant.places import Places, is_move, sizes_of

_AND = (aten.bitwise_and.Scalar, aten.bitwise_and.Tensor, aten.__and__.Scalar)
_RIGHT = (
    aten.__rshift__.Scalar,
    aten.__rshift__.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.bitwise_right_shift.Tensor,
)
_LEFT = (aten.__lshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar)
_BETWEEN = (CAST, *MUL, *DIV, *ADD, *SUB, *COPIES, aten.cat.default)
_STEPS = ("uint4", "int4", "int8")
_ROLES = ("values", "zeros", "scales", "offsets")
_NOT_NIBBLES = "the shifts and masks do not take whole nibbles"


@dataclass(frozen=True)
class Read:
    source: Node
    places: Places
    kind: str = "whole"
    """Or a `weight_type`; or `shifted`, for a nibble that still has other bits above it."""


@dataclass(frozen=True)
class Formula:
    values: Read
    zero: float = 0.0
    zeros: Read | None = None
    scales: Read | None = None
    offsets: Read | None = None

    @property
    def has_steps(self) -> bool:
        return self.values.kind in _STEPS

    @property
    def is_bare(self) -> bool:
        """Whether it is its values, less `zero`."""
        return not (self.zeros or self.scales)

    def reads(self) -> dict[str, Read]:
        return {role: read for role in _ROLES if (read := getattr(self, role))}

    def moved(self, how: Callable[[Places], Places]) -> "Formula":
        new: Any = {role: replace(x, places=how(x.places)) for role, x in self.reads().items()}
        return replace(self, **new)


def unpacks(node: Node) -> bool:
    """Whether `node` is made by views and arithmetic from integers that were shifted or masked.

    Bytes less a tensor of zero points count too: that is how torchao keeps 4-bit values.
    """
    pending, seen = [node], {node}
    while pending and len(seen) < 256:
        if not is_tensor(node := pending.pop(0)) or dtype(node) == torch.bool:
            continue
        if is_call(node, *_RIGHT) or (is_call(node, *_AND) and not is_tensor(operand(node, 1))):
            return True
        if is_call(node, *SUB) and is_tensor(operand(node, 1)) and _is_bytes(operand(node)):
            return True
        is_lookup = is_call(node, aten.index.Tensor) and len(shape(operand(node))) == 1
        if is_view(node) or is_lookup or is_call(node, *_BETWEEN):
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)
    return False


def _is_bytes(node: Any) -> bool:
    while is_call(node, CAST, *COPIES) or is_view(node):
        node = operand(node)
    return is_tensor(node) and node.op != "call_function" and dtype(node) == torch.int8


def read_formula(node: Node, working: torch.dtype) -> Formula:
    """Roundings to `working`, the model's dtype, are left out."""
    if is_move(node):
        piece = as_slice(node)
        source = read_formula(piece[0] if piece else operand(node), working)
        return source.moved(lambda places: places.after(node))
    if is_call(node, CAST):
        return _cast(node, read_formula(operand(node), working), working)
    if not unpacks(node):
        return _whole(node)
    if is_call(node, aten.cat.default):
        return _joined(node, [read_formula(each, working) for each in operand(node)])
    if is_call(node, *_RIGHT):
        return _shifted(node, working)
    if not is_call(node, *_AND, *ADD, *SUB, *MUL) or node.kwargs or len(node.args) > 2:
        step = "a table lookup" if is_call(node, aten.index.Tensor) else describe(node)
        raise Refusal(f"the 4-bit weights go through {step}")
    terms: list[Any] = [number(each) for each in node.args]
    for index, each in enumerate(node.args):
        if terms[index] is None:
            terms[index] = _operand_of(node, each, working)
    if not is_call(node, *SUB) and not getattr(terms[0], "has_steps", False):
        terms.sort(key=lambda each: isinstance(each, float) or each.values.kind == "whole")
    if is_call(node, *_AND):
        if terms[1] != 15 or not terms[0].is_bare or terms[0].zero:
            raise Refusal(_NOT_NIBBLES)
        return Formula(replace(terms[0].values, kind="uint4"))
    if (
        is_call(node, *SUB)
        and _is_bytes(operand(node))
        and dtype(terms[0].values.source) == torch.int8
    ):
        terms[0] = Formula(replace(terms[0].values, kind="int8"))
    return _arithmetic(node, *terms)


def _whole(node: Node) -> Formula:
    return Formula(Read(node, Places.dense(sizes_of(node), 8 * dtype(node).itemsize)))


def _operand_of(node: Node, given: Any, working: torch.dtype) -> Formula:
    if not is_tensor(given):
        raise Refusal("the weight's size is symbolic")
    return read_formula(given, working).moved(lambda places: places.broadcast(sizes_of(node)))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of one integer dtype is a value of the other."""
    is_wider = wide.itemsize > narrow.itemsize and (wide.is_signed or not narrow.is_signed)
    return wide == narrow or is_wider


def _cast(node: Node, formula: Formula, working: torch.dtype) -> Formula:
    old, new, kind = dtype(operand(node)), dtype(node), formula.values.kind
    is_integer = not (old.is_floating_point or old == torch.bool)
    if new.is_floating_point:
        keeps = new in (working, torch.float32) and (is_integer or old in FLOATS)
        keeps = keeps and kind != "shifted"
    else:  # Any cast between integers keeps the lowest nibble.
        is_low = kind in ("shifted", "uint4") and formula.is_bare and not formula.zero
        keeps = is_integer and new != torch.bool and (is_low or _holds(new, old))
    if not keeps and kind != "whole":
        raise Refusal(f"the 4-bit weights are cast to {new} on the way")
    return formula if keeps else _whole(node)


def _joined(node: Node, pieces: list[Formula]) -> Formula:
    kinds = {(x.zero, *((r, y.source, y.kind) for r, y in x.reads().items())) for x in pieces}
    if len(kinds) > 1:
        raise Refusal("the weight is joined from pieces that are unpacked in different ways")
    dim, new = argument(node, 1, "dim", 0) % len(shape(node)), dict[str, Any]()
    for role, read in pieces[0].reads().items():
        places = Places.joined([each.reads()[role].places for each in pieces], dim)
        new[role] = replace(read, places=places)
    return replace(pieces[0], **new)


def _shifted(node: Node, working: torch.dtype) -> Formula:
    packed, shifts, raised = operand(node), _constants(operand(node, 1)), 0
    if is_call(packed, *_LEFT):  # Up and down again extends the sign.
        packed, raised = operand(packed), _constants(operand(packed, 1))
    read = _operand_of(node, packed, working).values
    stored, starts = dtype(read.source), shifts - raised
    last = 8 * stored.itemsize - 4
    fits = read.kind == "whole" and not stored.is_floating_point and _holds(dtype(node), stored)
    if not fits or (starts % 4).any() or starts.min() < 0 or starts.max() > last:
        raise Refusal(_NOT_NIBBLES)
    kind, is_unwidened = "shifted", dtype(packed) == dtype(node) == stored
    if (shifts == last).all() and (is_unwidened or not raised):
        kind = "int4" if stored.is_signed else "uint4"
    elif raised:
        raise Refusal(_NOT_NIBBLES)
    places = read.places + Places.listed(starts).broadcast(sizes_of(node))
    return Formula(Read(read.source, places, kind))


def _constants(given: Any) -> Any:
    """The small integers that the graph itself spells out, in a shape that broadcasts alike."""
    if isinstance(given, int):
        return np.array(given)
    found: Any = None
    if is_call(given, prims.iota.default):
        step, start = (argument(given, 1, name) for name in ("step", "start"))
        found = np.arange(sizes_of(given)[0]) * step + start
    elif is_tensor(given) and given.op == "get_attr":
        with _disable_current_modes():
            found = np.array(
                operator.attrgetter(str(given.target))(given.graph.owning_module).tolist()
            )
    elif is_call(given, CAST, *COPIES, aten.lift_fresh_copy.default, aten.expand.default):
        found = _constants(operand(given))
    elif is_call(given, *MUL, *ADD) and not given.kwargs and len(given.args) == 2:
        found = (np.multiply if is_call(given, *MUL) else np.add)(*map(_constants, given.args))
    elif is_call(given, *RESHAPES):
        source = operand(given)
        found = np.broadcast_to(_constants(source), sizes_of(source)).reshape(sizes_of(given))
    if found is None:
        raise Refusal("the shifts are not constants of the graph")
    is_integer = not (dtype(given).is_floating_point or dtype(given) == torch.bool)
    if not is_integer or found.min() < 0 or found.max() > 64:
        raise Refusal(_NOT_NIBBLES)
    return found


def _arithmetic(node: Node, left: Any, right: Any) -> Formula:
    """`left` has the values. `right` is a number, or another formula."""
    if not getattr(left, "has_steps", False):
        raise Refusal(_NOT_NIBBLES)
    result, other = dtype(node), None if isinstance(right, float) else right
    if result.is_floating_point and other and other.values.kind == "whole" and not left.offsets:
        if is_call(node, *MUL) and not left.scales:
            return replace(left, scales=other.values)
        if is_call(node, *ADD) and left.scales:
            return replace(left, offsets=other.values)
    found = None
    if other is None and not left.scales and not is_call(node, *MUL):
        found = replace(left, zero=left.zero + (right if is_call(node, *SUB) else -right))
    elif other and is_call(node, *SUB) and left.is_bare and other.is_bare:
        is_known = other.values.kind in ("whole", "uint4")
        found = replace(left, zeros=other.values, zero=left.zero - other.zero) if is_known else None
    if found is None:
        raise Refusal("the 4-bit weights are not (values - zero points) * scales + offsets")
    # Nibbles and their differences fit in any signed integer, but not in an unsigned one.
    zeros = found.zeros and found.zeros.kind == "whole" and dtype(found.zeros.source)
    may_wrap = abs(found.zero) > 64 or (zeros and result.itemsize <= zeros.itemsize < 4)
    may_wrap = may_wrap or not (result.is_signed or (found.is_bare and found.zero <= 0))
    may_wrap = may_wrap or (found.values.kind == "int8" and result.itemsize == 1)
    if may_wrap and not result.is_floating_point:
        raise Refusal(f"subtracting the zero points in {result} may wrap around")
    return found
